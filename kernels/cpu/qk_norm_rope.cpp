#include "rondo/kernels/qk_norm_rope.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/qk_norm_rope.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/rms_norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

enum class Direction { forward, backward };

// One token's angles, which all its heads share.
class Rotation {
 public:
  Rotation(const QkNormRope& op, std::int64_t token, Direction direction)
      : pairs_(op.heads.size / 2) {
    const float sine_scale = direction == Direction::forward ? op.scale : -op.scale;
    for (std::int64_t i = 0; i < pairs_; ++i) {
      const float angle = static_cast<float>(op.positions[token]) * op.inverse_frequencies[i];
      cosines_[i] = std::cos(angle) * op.scale;
      sines_[i] = std::sin(angle) * sine_scale;
    }
  }

  // Rotates the head at element `from_first` of `from` into the one at `to_first` of `to`.
  HWY_INLINE void apply(const void* from, DType from_dtype, std::int64_t from_first, void* to,
                        DType to_dtype, std::int64_t to_first) const {
    const InputRow from_low(from, from_dtype, from_first, pairs_);
    const InputRow from_high(from, from_dtype, from_first + pairs_, pairs_);
    const OutputRow to_low(to, to_dtype, to_first, pairs_);
    const OutputRow to_high(to, to_dtype, to_first + pairs_, pairs_);
    for (std::int64_t i = 0; i < from_low.size(); i += kLanes) {
      const Floats low = from_low.load(i);
      const Floats high = from_high.load(i);
      const Floats cosine = load(cosines_ + i);
      const Floats sine = load(sines_ + i);
      to_low.store(i, hn::NegMulAdd(high, sine, low * cosine));
      to_high.store(i, hn::MulAdd(low, sine, high * cosine));
    }
  }

 private:
  std::int64_t pairs_;
  float cosines_[kMaxHeadSize / 2] = {};
  float sines_[kMaxHeadSize / 2] = {};
};

HWY_INLINE InputRow norm_of(const QkNormRope& op, int head) {
  return {head < op.heads.query ? op.query_norm : op.key_norm, op.dtype, 0, op.heads.size};
}

void copy_values(const QkNormRope& op, const void* from, void* to, std::int64_t token) {
  const std::int64_t count = op.heads.key_value * op.heads.size;
  const std::int64_t first = (token + 1) * op.heads.qkv_width() - count;
  convert(element_at(from, op.dtype, first), op.dtype, element_at(to, op.dtype, first), op.dtype,
          count);
}

}  // namespace

void qk_norm_rope_forward(const QkNormRopeForward& forward, std::int64_t token) {
  const QkNormRope& op = forward.op;
  const DType dtype = op.dtype;
  const std::int64_t size = op.heads.size;
  const Rotation rotation(op, token, Direction::forward);
  for (int head = 0; head < op.heads.query + op.heads.key_value; ++head) {
    const std::int64_t first = token * op.heads.qkv_width() + head * size;
    if (const InputRow weight = norm_of(op, head)) {
      const InputRow x(forward.qkv, dtype, first, size);
      float normed[kMaxHeadSize];
      normalize(x, inverse_rms_of(x, op.eps), weight, {normed, DType::fp32, 0, size});
      rotation.apply(normed, DType::fp32, 0, forward.out, dtype, first);
    } else {
      rotation.apply(forward.qkv, dtype, first, forward.out, dtype, first);
    }
  }
  copy_values(op, forward.qkv, forward.out, token);
}

void qk_norm_rope_backward(const QkNormRopeBackward& backward, std::int64_t token, float* partial) {
  const QkNormRope& op = backward.op;
  const DType dtype = op.dtype;
  const std::int64_t size = op.heads.size;
  const Rotation rotation(op, token, Direction::backward);
  for (int head = 0; head < op.heads.query + op.heads.key_value; ++head) {
    const std::int64_t first = token * op.heads.qkv_width() + head * size;
    if (const InputRow weight = norm_of(op, head)) {
      const InputRow x(backward.qkv, dtype, first, size);
      float dnormed[kMaxHeadSize];
      rotation.apply(backward.dout, dtype, first, dnormed, DType::fp32, 0);
      normalize_backward(x, inverse_rms_of(x, op.eps), weight, {dnormed, DType::fp32, 0, size},
                         {nullptr, dtype, 0, size}, {backward.dqkv, dtype, first, size},
                         {partial, DType::fp32, head < op.heads.query ? 0 : size, size});
    } else {
      rotation.apply(backward.dout, dtype, first, backward.dqkv, dtype, first);
    }
  }
  copy_values(op, backward.dout, backward.dqkv, token);
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(qk_norm_rope_forward);
HWY_EXPORT(qk_norm_rope_backward);

void QkNormRopeForward::cpu() const {
  const std::int64_t grain = rows_per_piece(op.heads.qkv_width());
  parallel_for(op.tokens, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t token = begin; token < end; ++token)
      HWY_DYNAMIC_DISPATCH(qk_norm_rope_forward)(*this, token);
  });
}

void QkNormRopeBackward::cpu() const {
  const std::int64_t size = op.heads.size;
  const std::int64_t grain = rows_per_partial_sum(op.tokens, op.heads.qkv_width());
  parallel_for(op.tokens, grain, [&](std::int64_t begin, std::int64_t end) {
    float* partial = partials != nullptr ? partials + begin / grain * 2 * size : nullptr;
    if (partial != nullptr) std::fill_n(partial, 2 * size, 0.0F);
    for (std::int64_t token = begin; token < end; ++token)
      HWY_DYNAMIC_DISPATCH(qk_norm_rope_backward)(*this, token, partial);
  });
  if (partials == nullptr) return;
  add_partial_sums(partials, ceil_div(op.tokens, grain), 2 * size, dquery_norm, size);
  add_partial_sums(partials + size, ceil_div(op.tokens, grain), 2 * size, dkey_norm, size);
}

}  // namespace rondo
#endif
