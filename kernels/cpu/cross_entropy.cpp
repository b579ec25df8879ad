#include "rondo/kernels/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

// Lanes past the row's end hold minus infinity, which the softmax gives no weight.
HWY_INLINE Floats load_logits(const OutputRow& logits, std::int64_t i) {
  if (HWY_LIKELY(i + kLanes <= logits.size())) return logits.load(i);
  return hn::IfThenElse(hn::FirstN(kFloats, logits.size() - i), logits.load(i), splat(-HUGE_VALF));
}

float largest_of(const OutputRow logits) {
  Floats largest = splat(-HUGE_VALF);
  for (std::int64_t i = 0; i < logits.size(); i += kLanes)
    largest = hn::Max(largest, load_logits(logits, i));
  return max_of(largest);
}

// Short runs are added up in double: one fp32 sum would lose a vocabulary's many small terms.
double sum_of_exponentials(const OutputRow logits, float largest) {
  constexpr std::int64_t kRun = 32 * kLanes;
  double total = 0;
  for (std::int64_t first = 0; first < logits.size(); first += kRun) {
    const std::int64_t end = std::min(first + kRun, logits.size());
    Floats sum = splat(0);
    for (std::int64_t i = first; i < end; i += kLanes)
      sum += exponential(load_logits(logits, i) - splat(largest));
    total += sum_of(sum);
  }
  return total;
}

}  // namespace

void cross_entropy_row(const CrossEntropyRows& op, std::int64_t row) {
  const OutputRow logits(op.logits, op.dtype, row * op.stride, op.classes);
  const std::int32_t target = op.targets[row];
  const bool has_target = target >= 0 && target < op.classes;
  const OutputRow target_logit(op.logits, op.dtype, row * op.stride + (has_target ? target : 0), 1);

  const float largest = largest_of(logits);
  const double sum = sum_of_exponentials(logits, largest);
  const double loss =
      has_target ? std::log(sum) + (double{largest} - hn::GetLane(target_logit.load(0))) : NAN;
  op.losses[row] = static_cast<float>(loss);
  if (!op.write_gradient) return;

  const double factor =
      op.scale * (op.upstream != nullptr ? op.upstream[row * op.upstream_stride] : 1.0F);
  const Floats weight = splat(static_cast<float>(factor / sum));
  for (std::int64_t i = 0; i < logits.size(); i += kLanes)
    logits.store(i, exponential(logits.load(i) - splat(largest)) * weight);
  if (has_target) target_logit.store(0, splat(static_cast<float>(std::expm1(-loss) * factor)));
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(cross_entropy_row);

void CrossEntropyRows::cpu() const {
  parallel_for(rows, rows_per_piece(classes), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      HWY_DYNAMIC_DISPATCH(cross_entropy_row)(*this, row);
  });
}

void TotalLoss::cpu() const {
  double sum = 0;
  for (std::int64_t i = 0; i < count; ++i) sum += losses[i];
  *out = static_cast<float>(sum * scale);
}

}  // namespace rondo
#endif
