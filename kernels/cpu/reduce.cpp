#include "rondo/kernels/reduce.h"

#include <cmath>

#include "rondo/kernels/cpu/rows.h"
#include "rondo/kernels/cpu/runs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/reduce.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

// Whether `next` takes the lead from an earlier number.
HWY_INLINE auto beats(Floats next, Floats best) {
  return hn::AndNot(hn::IsNaN(best), hn::Or(next > best, hn::IsNaN(next)));
}

// A part of a contiguous row, whose lanes each take every kLanes-th entry.
void reduce_row(const ReduceParts& op, std::int64_t task, std::int64_t i, std::int64_t first,
                std::int64_t count) {
  const InputRow x(op.x, op.dtype, i * op.length + first, count);
  if (op.reducer == Reducer::sum) {
    constexpr std::int64_t kBlock = 64 * kLanes;  // bounds the error of a running sum
    Floats total = splat(0);
    for (std::int64_t block = 0; block < count; block += kBlock) {
      Floats sums = splat(0);
      for (std::int64_t j = block; j < std::min(block + kBlock, count); j += kLanes)
        sums += x.load(j);
      total += sums;
    }
    op.out[task] = sum_of(total) / op.divisor;
    return;
  }
  const Floats sign = splat(op.sign());
  const Floats end = splat(static_cast<float>(count));
  Floats best = splat(-INFINITY);
  Floats best_entry = splat(0);
  Floats entry = hn::Iota(kFloats, 0);
  for (std::int64_t j = 0; j < count; j += kLanes, entry += splat(kLanes)) {
    const Floats next = sign * x.load(j);
    const auto leads = hn::And(entry < end, beats(next, best));
    best = hn::IfThenElse(leads, next, best);
    best_entry = hn::IfThenElse(leads, entry, best_entry);
  }
  const bool has_nan = !hn::AllFalse(kFloats, hn::IsNaN(best));
  const float value = has_nan ? NAN : max_of(best);
  const auto ties = has_nan ? hn::IsNaN(best) : best == splat(value);
  const float earliest =
      hn::GetLane(hn::MinOfLanes(kFloats, hn::IfThenElse(ties, best_entry, end)));
  op.store_extreme(task, value, i, first + static_cast<std::int64_t>(earliest), 0);
}

// A part of a run of columns, a lane for each.
void reduce_columns(const ReduceParts& op, std::int64_t task, std::int64_t i, std::int64_t first,
                    std::int64_t count, std::int64_t left) {
  const std::int64_t width = std::min(kRun, op.inner - left);
  const bool is_sum = op.reducer == Reducer::sum;
  const Floats sign = splat(op.sign());
  Run<float> values;
  Run<float> entries;
  std::fill_n(values.begin(), round_up(width, kLanes), is_sum ? 0 : -INFINITY);
  std::fill_n(entries.begin(), round_up(width, kLanes), 0);
  for (std::int64_t j = 0; j < count; ++j) {
    const InputRow x(op.x, op.dtype, (i * op.length + first + j) * op.inner + left, width);
    for (std::int64_t k = 0; is_sum && k < width; k += kLanes)
      store(&values[k], load(&values[k]) + x.load(k));
    for (std::int64_t k = 0; !is_sum && k < width; k += kLanes) {
      const Floats next = sign * x.load(k);
      const auto leads = beats(next, load(&values[k]));
      store(&values[k], hn::IfThenElse(leads, next, load(&values[k])));
      store(&entries[k], hn::IfThenElse(leads, splat(static_cast<float>(j)), load(&entries[k])));
    }
  }
  const std::int64_t place = task * op.inner + left;
  for (std::int64_t k = 0; is_sum && k < width; ++k) op.out[place + k] = values[k] / op.divisor;
  for (std::int64_t k = 0; !is_sum && k < width; ++k)
    op.store_extreme(place + k, values[k], i, first + static_cast<std::int64_t>(entries[k]),
                     left + k);
}

}  // namespace

void reduce_pieces(const ReduceParts op, std::int64_t begin, std::int64_t end) {
  const std::int64_t runs = ceil_div(op.inner, kRun);
  const std::int64_t parts = op.parts();
  for (std::int64_t piece = begin; piece < end; ++piece) {
    const std::int64_t task = piece / runs;
    const std::int64_t first = task % parts * op.part_length();
    const std::int64_t count = std::min(op.part_length(), op.length - first);
    if (op.inner == 1) {
      reduce_row(op, task, task / parts, first, count);
    } else {
      reduce_columns(op, task, task / parts, first, count, piece % runs * kRun);
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(reduce_pieces);

void ReduceParts::cpu() const {
  parallel_for(outer * parts() * ceil_div(inner, kRun),
               rows_per_piece(std::min(length, part_length()) * std::min(inner, kRun)),
               [&](std::int64_t begin, std::int64_t end) {
                 HWY_DYNAMIC_DISPATCH(reduce_pieces)(*this, begin, end);
               });
}

}  // namespace rondo
#endif
