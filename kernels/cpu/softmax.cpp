#include "rondo/kernels/softmax.h"

#include <cmath>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/exp-inl.h"

// Each pass after a row's first finds it in the cache.

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

// `values`, with `padding` in the lanes past the row's end.
HWY_INLINE Floats padded(Floats values, std::int64_t i, std::int64_t width, float padding) {
  if (HWY_LIKELY(i + kLanes <= width)) return values;
  return hn::IfThenElse(hn::FirstN(kFloats, width - i), values, splat(padding));
}

// A sum that is moved into a double now and then, so that a long row loses no digits.
class LongSum {
 public:
  HWY_INLINE LongSum() : recent_(splat(0)) {}

  HWY_INLINE void add(Floats values) {
    recent_ += values;
    if (++count_ % 64 != 0) return;
    earlier_ += sum_of(recent_);
    recent_ = splat(0);
  }
  HWY_INLINE float total() const { return static_cast<float>(earlier_ + sum_of(recent_)); }

 private:
  Floats recent_;
  double earlier_ = 0;
  std::uint64_t count_ = 0;
};

struct Exponentials {
  float largest;
  /// Of exp(x - largest). NaN if an element is, or if `largest` is infinite.
  float sum;
};

HWY_INLINE Exponentials exponentials_of(const InputRow& x) {
  Floats most = splat(-INFINITY);
  for (std::int64_t i = 0; i < x.size(); i += kLanes)
    most = hn::Max(most, padded(x.load(i), i, x.size(), -INFINITY));
  const float largest = max_of(most);
  LongSum sum;
  for (std::int64_t i = 0; i < x.size(); i += kLanes)
    sum.add(padded(exponential(x.load(i) - splat(largest)), i, x.size(), 0));
  return {largest, sum.total()};
}

}  // namespace

void softmax_forward(const SoftmaxForward op, std::int64_t begin, std::int64_t end) {
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow x(op.x, op.dtype, row * op.width, op.width);
    const OutputRow y(op.y, op.dtype, row * op.width, op.width);
    const Exponentials found = exponentials_of(x);
    const Floats scale = splat(op.is_log ? std::log(found.sum) : 1 / found.sum);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      const Floats shifted = x.load(i) - splat(found.largest);
      y.store(i, op.is_log ? shifted - scale : exponential(shifted) * scale);
    }
  }
}

void softmax_backward(const SoftmaxBackward op, std::int64_t begin, std::int64_t end) {
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow y(op.y, op.dtype, row * op.width, op.width);
    const InputRow dy(op.dy, op.dtype, row * op.width, op.width);
    const OutputRow dx(op.dx, op.dtype, row * op.width, op.width);
    LongSum sum;
    for (std::int64_t i = 0; i < op.width; i += kLanes)
      sum.add(op.is_log ? dy.load(i) : dy.load(i) * y.load(i));
    const Floats total = splat(sum.total());
    for (std::int64_t i = 0; i < op.width; i += kLanes)
      dx.store(i, op.is_log ? dy.load(i) - exponential(y.load(i)) * total
                            : y.load(i) * (dy.load(i) - total));
  }
}

void class_loss_forward(const ClassLossForward kernel, std::int64_t begin, std::int64_t end) {
  const ClassRows& op = kernel.op;
  const InputRow weights(op.weights, DType::fp32, 0, op.width);
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow x(op.x, op.dtype, row * op.width, op.width);
    const Exponentials found = exponentials_of(x);
    LongSum gaps;
    LongSum total_weight;
    for (std::int64_t i = 0; op.smoothing > 0 && i < op.width; i += kLanes) {
      const Floats weight = weights ? weights.load(i) : padded(splat(1), i, op.width, 0);
      gaps.add(weight * (splat(found.largest) - x.load(i)));
      total_weight.add(weight);
    }
    const float gap = op.has_target(row) ? found.largest - hn::GetLane(x.load(op.targets[row])) : 0;
    kernel.store(row,
                 {found.largest, std::log(found.sum), gap, gaps.total(), total_weight.total()});
  }
}

void class_loss_backward(const ClassLossBackward kernel, std::int64_t begin, std::int64_t end) {
  const ClassRows& op = kernel.op;
  const InputRow weights(op.weights, DType::fp32, 0, op.width);
  const Floats spread = splat(op.spread());
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow x(op.x, op.dtype, row * op.width, op.width);
    const OutputRow dx(kernel.dx, op.dtype, row * op.width, op.width);
    const ClassRows::Summary summary = op.summaries[row];
    const Floats dloss = splat(op.ignores(row) ? 0 : kernel.dlosses[row]);
    const Floats target_mass = splat(op.target_mass(row));
    const auto target = hn::Set(kInts, op.targets[row]);
    auto classes = hn::Iota(kInts, 0);
    for (std::int64_t i = 0; i < op.width; i += kLanes, classes += hn::Set(kInts, kLanes)) {
      const Floats p = exponential(x.load(i) - splat(summary.largest) - splat(summary.log_sum));
      const Floats mass =
          (weights ? spread * weights.load(i) : spread) +
          hn::IfThenElseZero(hn::RebindMask(kFloats, classes == target), target_mass);
      dx.store(i, dloss * (splat(summary.total_mass) * p - mass));
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {
namespace {

HWY_EXPORT(softmax_forward);
HWY_EXPORT(softmax_backward);
HWY_EXPORT(class_loss_forward);
HWY_EXPORT(class_loss_backward);

}  // namespace

void SoftmaxForward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(softmax_forward)(*this, begin, end);
  });
}

void SoftmaxBackward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(softmax_backward)(*this, begin, end);
  });
}

void ClassLossForward::cpu() const {
  parallel_for(op.rows, rows_per_piece(op.width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(class_loss_forward)(*this, begin, end);
  });
}

void ClassLossBackward::cpu() const {
  parallel_for(op.rows, rows_per_piece(op.width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(class_loss_backward)(*this, begin, end);
  });
}

}  // namespace rondo
#endif
