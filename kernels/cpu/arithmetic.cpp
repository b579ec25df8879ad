#include "rondo/kernels/arithmetic.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "rondo/core/elementwise.h"
#include "rondo/kernels/cpu/runs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/arithmetic.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/functions-inl.h"

// Elements are widened a run at a time, so a formula has one loop for all dtypes and shapes.

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

// Of whole vectors.
void apply_formula(Formula formula, const std::array<const float*, Walk::kArrays> inputs,
                   float number, float* out, std::int64_t count) {
  const Floats d = splat(number);
#define RONDO_CASE(name, expression)                                                  \
  case Formula::name:                                                                 \
    for (std::int64_t i = 0; i < count; i += kLanes) {                                \
      [[maybe_unused]] const Floats a = load(inputs[0] + i), b = load(inputs[1] + i), \
                                    c = load(inputs[2] + i);                          \
      store(out + i, expression);                                                     \
    }                                                                                 \
    return;
  switch (formula) {
    RONDO_PLAIN_FORMULAS(RONDO_CASE)
    RONDO_COSTLY_FORMULAS(RONDO_CASE)
  }
#undef RONDO_CASE
}

void drop_run(const DropElements op, std::int64_t first, std::int64_t count) {
  // The compiler gives each lane a Philox counter.
  Run<std::uint32_t> words;
  const std::int64_t groups = round_up(count, kMostLanes) / 4;
  for (std::int64_t group = 0; group < groups; ++group) {
    const std::array<std::uint32_t, 4> four = op.key.words(first / 4 + group);
    for (int i = 0; i < 4; ++i) words[4 * group + i] = four[i];
  }
  const InputRow x(op.x, op.dtype, first, count);
  const OutputRow y(op.out, op.dtype, first, count);
  const auto threshold = hn::Set(kWords, std::min<std::uint64_t>(op.threshold, UINT32_MAX));
  const Floats scale = splat(op.factor(UINT32_MAX));
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const auto drops = hn::RebindMask(kFloats, hn::LoadU(kWords, &words[i]) < threshold);
    y.store(i, x.load(i) * hn::IfThenZeroElse(drops, scale));
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(apply_formula);
HWY_EXPORT(drop_run);

void MapElements::cpu() const {
  parallel_for(walk.count(), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    std::array<Run<float>, Walk::kArrays> buffers;
    std::array<const float*, Walk::kArrays> values{};
    for (int i = 0; i < Walk::kArrays; ++i) {
      if (inputs[i] != nullptr) continue;
      std::fill_n(buffers[i].begin(), std::min(kRun, round_up(end - begin, kMostLanes)),
                  numbers[i]);
      values[i] = buffers[i].data();
    }
    for (Run<float> results; begin < end; begin += kRun) {
      const std::int64_t count = std::min(kRun, end - begin);
      for (int i = 0; i < Walk::kArrays; ++i) {
        if (inputs[i] != nullptr)
          values[i] = read_floats({walk, i, inputs[i], dtype}, begin, count, buffers[i]);
      }
      const bool in_place = dtype == DType::fp32 && count % kMostLanes == 0;
      void* to = element_at(out, dtype, begin);
      HWY_DYNAMIC_DISPATCH(apply_formula)
      (formula, values, numbers[3], in_place ? static_cast<float*>(to) : results.data(), count);
      if (!in_place) convert(results.data(), DType::fp32, to, dtype, count);
    }
  });
}

void DropElements::cpu() const {
  for_each_run(count, [&](std::int64_t first, std::int64_t size) {
    HWY_DYNAMIC_DISPATCH(drop_run)(*this, first, size);
  });
}

void SumElements::cpu() const {
  constexpr std::int64_t kLanes = 16;  // independent sums, which the compiler puts in vectors
  const std::int64_t grain = std::max(kRun, round_up(ceil_div(count, partial_count(count)), kRun));
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    double& partial = partials[begin / grain];
    std::array<double, kLanes> sums{};
    for (Run<float> values; begin < end; begin += kRun) {
      const std::int64_t size = std::min(kRun, end - begin);
      convert(element_at(x, dtype, begin), dtype, values.data(), DType::fp32, size);
      std::fill(values.begin() + size, values.end(), 0);
      for (std::int64_t i = 0; i < size; i += kLanes) {
        for (std::int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += values[i + lane];
      }
    }
    partial = std::accumulate(sums.begin(), sums.end(), 0.0);
  });
  const double total = std::accumulate(partials, partials + ceil_div(count, grain), 0.0);
  *out = static_cast<float>(total / divisor);
}

void SpreadElement::cpu() const {
  Fill{dtype, out, static_cast<float>(*value / divisor), count}.cpu();
}

}  // namespace rondo
#endif
