#include "rondo/kernels/routing.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/routing.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

void sum_copies_of(const SumCopies op, std::int64_t begin, std::int64_t end) {
  for (std::int64_t token = begin; token < end; ++token) {
    const std::int32_t* copies = op.copies + token * op.count;
    const InputRow residual(op.residual, op.dtype, token * op.width, op.width);
    const OutputRow out(op.out, op.dtype, token * op.width, op.width);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      Floats sum = splat(0);
      for (std::int64_t j = 0; j < op.count; ++j)
        sum += InputRow(op.rows, op.dtype, copies[j] * op.width, op.width).load(i);
      out.store(i, residual ? residual.load(i) + sum : sum);
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(sum_copies_of);

void ChooseExperts::cpu() const {
  parallel_for(tokens, rows_per_piece(8L * experts), [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::pair<float, std::int32_t>> ranked(experts);
    for (std::int64_t token = begin; token < end; ++token) {
      for (std::int32_t expert = 0; expert < experts; ++expert) {
        const float score = scores[token * experts + expert];
        ranked[expert] = {std::isnan(score) ? HUGE_VALF : -score, expert};
      }
      std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end());
      for (std::int32_t j = 0; j < count; ++j) chosen[token * count + j] = ranked[j].second;
    }
  });
}

void GroupTokens::cpu() const {
  std::fill_n(offsets, experts + 1, 0);
  for (std::int64_t i = 0; i < tokens * count; ++i) ++offsets[chosen[i] + 1];
  std::partial_sum(offsets, offsets + experts + 1, offsets);
  std::vector<std::int32_t> next(offsets, offsets + experts);
  for (std::int64_t token = 0, i = 0; token < tokens; ++token) {
    for (std::int32_t j = 0; j < count; ++j, ++i) {
      const std::int32_t copy = copies[i] = next[chosen[i]]++;
      token_of_copy[copy] = static_cast<std::int32_t>(token);
      expert_of_copy[copy] = chosen[i];
      mask[token * experts + chosen[i]] = 1;
    }
  }
}

void SumCopies::cpu() const {
  parallel_for(tokens, rows_per_piece(width * count), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(sum_copies_of)(*this, begin, end);
  });
}

}  // namespace rondo
#endif
