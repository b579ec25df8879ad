#include "rondo/kernels/normalization.h"

#include <algorithm>
#include <vector>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/normalization.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

// A share's rows are walked in bands that stay in L1, and a band one vector of channels at a time,
// so that what belongs to the channels stays in registers.
constexpr std::int64_t kBandRows = 8;

// One share of one sample's rows.
struct Share {
  Share(const ChannelNorm& norm, std::int64_t index)
      : sample(index / norm.shares()),
        number(index % norm.shares()),
        begin(sample * norm.rows + number * norm.rows_per_share()),
        end(std::min(begin + norm.rows_per_share(), (sample + 1) * norm.rows)) {}

  std::int64_t sample, number, begin, end;
};

// Calls `body(channel, begin, end)` for each vector of channels in each band. The processor's own
// prefetcher does not follow that order, so each call asks for a part of the next band of `arrays`.
template <class Body>
HWY_INLINE void for_each_column(const ChannelNorm& norm, const Share& share,
                                std::initializer_list<const void*> arrays, const Body& body) {
  constexpr std::int64_t kLineBytes = 64;
  const std::int64_t size = norm.dtype == DType::fp32 ? 4 : 2;
  const std::int64_t total = norm.samples * norm.rows * norm.channels * size;
  for (std::int64_t row = share.begin; row < share.end; row += kBandRows) {
    for (std::int64_t channel = 0; channel < norm.channels; channel += kLanes) {
      const std::int64_t first = ((row + kBandRows) * norm.channels + channel * kBandRows) * size;
      const std::int64_t end = std::min(first + kLanes * kBandRows * size, total);
      for (const void* array : arrays) {
        for (std::int64_t byte = first; byte < end && array != nullptr; byte += kLineBytes)
          __builtin_prefetch(static_cast<const char*>(array) + byte);
      }
      body(channel, row, std::min(row + kBandRows, share.end));
    }
  }
}

HWY_INLINE InputRow input(const ChannelNorm& norm, const void* data, std::int64_t row) {
  return {data, norm.dtype, row * norm.channels, norm.channels};
}

HWY_INLINE OutputRow output(const ChannelNorm& norm, void* data, std::int64_t row) {
  return {data, norm.dtype, row * norm.channels, norm.channels};
}

HWY_INLINE OutputRow floats(const ChannelNorm& norm, float* data, std::int64_t row) {
  return {data, DType::fp32, row * norm.channels, norm.channels};
}

HWY_INLINE Floats load_or(const InputRow& row, std::int64_t i, float absent) {
  return row ? row.load(i) : splat(absent);
}

// The share's two rows of partial sums.
class Sums {
 public:
  Sums(const ChannelNorm& norm, const Share& share)
      : norm_(norm),
        data_(norm.partials + (share.number * norm.samples + share.sample) * 2 * norm.channels) {
    std::fill_n(data_, 2 * norm.channels, 0.0F);
  }

  HWY_INLINE void add(std::int64_t channel, Floats first, Floats second) const {
    floats(norm_, data_, 0).store(channel, floats(norm_, data_, 0).load(channel) + first);
    floats(norm_, data_, 1).store(channel, floats(norm_, data_, 1).load(channel) + second);
  }

 private:
  const ChannelNorm& norm_;
  float* data_;
};

HWY_INLINE Floats masked_dy(const ChannelNormBackward& op, std::int64_t row, std::int64_t channel) {
  const Floats dy = input(op.norm, op.dy, row).load(channel);
  if (op.y == nullptr) return dy;
  return hn::IfThenZeroElse(input(op.norm, op.y, row).load(channel) <= splat(0), dy);
}

// Zero past the row's end.
HWY_INLINE Floats centered(const InputRow& x, std::int64_t i, float mean) {
  return hn::IfThenElseZero(hn::FirstN(kFloats, std::min(kLanes, x.size() - i)),
                            x.load(i) - splat(mean));
}

}  // namespace

void choose_origins(const ChannelNorm norm) {
  for (std::int64_t sample = 0; sample < norm.samples; ++sample) {
    for (std::int64_t i = 0; i < norm.channels; i += kLanes) {
      const Floats a = input(norm, norm.x, norm.probe_row(sample, 0)).load(i);
      const Floats b = input(norm, norm.x, norm.probe_row(sample, 1)).load(i);
      const Floats c = input(norm, norm.x, norm.probe_row(sample, 2)).load(i);
      floats(norm, norm.mean, sample).store(i, hn::Max(hn::Min(a, b), hn::Min(hn::Max(a, b), c)));
    }
  }
}

void sum_distances(const ChannelNormForward op, std::int64_t index) {
  const ChannelNorm& norm = op.norm;
  const Share share(norm, index);
  const Sums sums(norm, share);
  const std::initializer_list<const void*> arrays = {norm.x};
  for_each_column(norm, share, arrays, [&](auto channel, auto begin, auto end) HWY_ATTR {
    const Floats origin = floats(norm, norm.mean, share.sample).load(channel);
    Floats sum = splat(0);
    Floats squares = splat(0);
    for (std::int64_t row = begin; row < end; ++row) {
      const Floats distance = input(norm, norm.x, row).load(channel) - origin;
      sum += distance;
      squares = hn::MulAdd(distance, distance, squares);
    }
    sums.add(channel, sum, squares);
  });
}

void normalize_channels(const ChannelNormForward op, std::int64_t index) {
  const ChannelNorm& norm = op.norm;
  const Share share(norm, index);
  const std::initializer_list<const void*> arrays = {norm.x, op.residual, op.y};
  for_each_column(norm, share, arrays, [&](auto channel, auto begin, auto end) HWY_ATTR {
    const Floats mean = floats(norm, norm.mean, share.sample).load(channel);
    const Floats scale = floats(norm, norm.inverse_std, share.sample).load(channel) *
                         load_or(input(norm, norm.weight, 0), channel, 1);
    const Floats bias = load_or(input(norm, op.bias, 0), channel, 0);
    for (std::int64_t row = begin; row < end; ++row) {
      Floats y = hn::MulAdd(input(norm, norm.x, row).load(channel) - mean, scale, bias);
      if (op.residual != nullptr) y += input(norm, op.residual, row).load(channel);
      output(norm, op.y, row).store(channel, op.relu ? hn::IfThenZeroElse(y < splat(0), y) : y);
    }
  });
}

void sum_gradients(const ChannelNormBackward op, std::int64_t index) {
  const ChannelNorm& norm = op.norm;
  const Share share(norm, index);
  const Sums sums(norm, share);
  const std::initializer_list<const void*> arrays = {norm.x, op.dy, op.y};
  for_each_column(norm, share, arrays, [&](auto channel, auto begin, auto end) HWY_ATTR {
    const Floats mean = floats(norm, norm.mean, share.sample).load(channel);
    Floats sum = splat(0);
    Floats dot = splat(0);
    for (std::int64_t row = begin; row < end; ++row) {
      const Floats dy = masked_dy(op, row, channel);
      sum += dy;
      dot = hn::MulAdd(dy, input(norm, norm.x, row).load(channel) - mean, dot);
    }
    sums.add(channel, sum, dot * floats(norm, norm.inverse_std, share.sample).load(channel));
  });
}

void normalize_channels_backward(const ChannelNormBackward op, std::int64_t index) {
  const ChannelNorm& norm = op.norm;
  const Share share(norm, index);
  const std::initializer_list<const void*> arrays = {norm.x, op.dy, op.y, op.dx, op.masked_dy};
  for_each_column(norm, share, arrays, [&](auto channel, auto begin, auto end) HWY_ATTR {
    const Floats mean = floats(norm, norm.mean, share.sample).load(channel);
    const Floats inverse_std = floats(norm, norm.inverse_std, share.sample).load(channel);
    const Floats weight = load_or(input(norm, norm.weight, 0), channel, 1);
    const Floats offset = floats(norm, op.means, 2 * share.sample).load(channel);
    const Floats slope = floats(norm, op.means, 2 * share.sample + 1).load(channel) * inverse_std;
    for (std::int64_t row = begin; row < end; ++row) {
      const Floats dy = masked_dy(op, row, channel);
      const Floats fit = hn::MulAdd(input(norm, norm.x, row).load(channel) - mean, slope, offset);
      output(norm, op.dx, row).store(channel, hn::MulSub(dy, weight, fit) * inverse_std);
      if (op.masked_dy != nullptr) output(norm, op.masked_dy, row).store(channel, dy);
    }
  });
}

void layer_norm_forward(const LayerNormForward op, std::int64_t begin, std::int64_t end) {
  const InputRow weight(op.weight, op.dtype, 0, op.width);
  const InputRow bias(op.bias, op.dtype, 0, op.width);
  const auto width = static_cast<float>(op.width);
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow x(op.x, op.dtype, row * op.width, op.width);
    const OutputRow y(op.y, op.dtype, row * op.width, op.width);
    Floats sum = splat(0);
    for (std::int64_t i = 0; i < op.width; i += kLanes) sum += x.load(i);
    const float mean = op.statistics[2 * row] = sum_of(sum) / width;
    Floats squares = splat(0);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      const Floats distance = centered(x, i, mean);
      squares = hn::MulAdd(distance, distance, squares);
    }
    const float scale = op.statistics[2 * row + 1] =
        1 / std::sqrt(sum_of(squares) / width + op.eps);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      y.store(i, hn::MulAdd((x.load(i) - splat(mean)) * splat(scale), load_or(weight, i, 1),
                            load_or(bias, i, 0)));
    }
  }
}

void layer_norm_backward(const LayerNormBackward op, std::int64_t begin, std::int64_t end,
                         float* partial) {
  std::fill_n(partial, 2 * op.width, 0.0F);
  const OutputRow dbias(partial, DType::fp32, 0, op.width);
  const OutputRow dweight(partial, DType::fp32, op.width, op.width);
  const InputRow weight(op.weight, op.dtype, 0, op.width);
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow x(op.x, op.dtype, row * op.width, op.width);
    const InputRow dy(op.dy, op.dtype, row * op.width, op.width);
    const OutputRow dx(op.dx, op.dtype, row * op.width, op.width);
    const Floats mean = splat(op.statistics[2 * row]);
    const Floats scale = splat(op.statistics[2 * row + 1]);
    Floats sum = splat(0);
    Floats dot = splat(0);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      const Floats normed = (x.load(i) - mean) * scale;
      const Floats weighted = dy.load(i) * load_or(weight, i, 1);
      sum += weighted;
      dot = hn::MulAdd(weighted, normed, dot);
      dbias.store(i, dbias.load(i) + dy.load(i));
      dweight.store(i, hn::MulAdd(dy.load(i), normed, dweight.load(i)));
    }
    const Floats offset = splat(sum_of(sum) / static_cast<float>(op.width));
    const Floats slope = splat(sum_of(dot) / static_cast<float>(op.width)) * scale;
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      const Floats fit = hn::MulAdd(x.load(i) - mean, slope, offset);
      dx.store(i, hn::MulSub(dy.load(i), load_or(weight, i, 1), fit) * scale);
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {
namespace {

HWY_EXPORT(choose_origins);
HWY_EXPORT(sum_distances);
HWY_EXPORT(normalize_channels);
HWY_EXPORT(sum_gradients);
HWY_EXPORT(normalize_channels_backward);
HWY_EXPORT(layer_norm_forward);
HWY_EXPORT(layer_norm_backward);

void for_each_share(const ChannelNorm& norm, const std::function<void(std::int64_t)>& body) {
  const std::int64_t grain =
      rows_per_piece(std::min(norm.rows, norm.rows_per_share()) * norm.channels);
  parallel_for(norm.samples * norm.shares(), grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) body(index);
  });
}

void add_shares(const ChannelNorm& norm) {
  const std::int64_t size = norm.share_size();
  add_partial_sums(norm.partials + size, norm.shares() - 1, size, norm.partials, size);
}

}  // namespace

void ChannelNormForward::cpu() const {
  if (!norm.uses_running) {
    HWY_DYNAMIC_DISPATCH(choose_origins)(norm);
    for_each_share(norm, [&](std::int64_t i) { HWY_DYNAMIC_DISPATCH(sum_distances)(*this, i); });
    add_shares(norm);
  }
  for (std::int64_t group = 0; group < norm.samples * norm.groups; ++group) finish_group(group);
  for_each_share(norm, [&](std::int64_t i) { HWY_DYNAMIC_DISPATCH(normalize_channels)(*this, i); });
}

void ChannelNormBackward::cpu() const {
  for_each_share(norm, [&](std::int64_t i) { HWY_DYNAMIC_DISPATCH(sum_gradients)(*this, i); });
  add_shares(norm);
  const std::int64_t channels = norm.channels;
  std::vector<float> weight(channels, 1);
  if (norm.weight != nullptr)
    convert(norm.weight, norm.dtype, weight.data(), DType::fp32, channels);
  for (std::int64_t group = 0; group < norm.samples * norm.groups; ++group)
    finish_group(group, [&](std::int64_t channel) { return weight[channel]; });
  add_partial_sums(norm.partials, norm.samples, 2 * channels, dbias, channels);
  add_partial_sums(norm.partials + channels, norm.samples, 2 * channels, dweight, channels);
  for_each_share(norm, [&](std::int64_t i) {
    HWY_DYNAMIC_DISPATCH(normalize_channels_backward)(*this, i);
  });
}

void LayerNormForward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(layer_norm_forward)(*this, begin, end);
  });
}

void LayerNormBackward::cpu() const {
  const std::int64_t grain = rows_per_partial_sum(rows, width);
  parallel_for(rows, grain, [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(layer_norm_backward)
    (*this, begin, end, partials + begin / grain * 2 * width);
  });
  add_partial_sums(partials, ceil_div(rows, grain), 2 * width, dbias, width);
  add_partial_sums(partials + width, ceil_div(rows, grain), 2 * width, dweight, width);
}

}  // namespace rondo
#endif
