#include "rondo/kernels/arithmetic.h"

#include <bit>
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

// At least `count` of the key's words, from a multiple of four on.
void draw_words(RandomKey key, std::int64_t first, std::int64_t count, Run<std::uint32_t>& words) {
#if HWY_TARGET == HWY_SCALAR
  for (std::int64_t i = 0; i < count; i += 4)
    std::copy_n(key.words((first + i) / 4).begin(), 4, &words[i]);
#else
  // `philox`, with a counter in each 64-bit lane. A word is a lane's low half.
  constexpr std::uint64_t kUse = 3;
  static_assert(RandomKey(7).words(5) ==
                philox(std::bit_cast<std::uint64_t>(RandomKey(7)), 5, kUse));
  const hn::Repartition<std::uint64_t, FloatTag> wide;
  const auto bits = std::bit_cast<std::uint64_t>(key);
  constexpr int kChains = 4;  // side by side, since each round waits for the last
  constexpr std::int64_t kWordsOfChain = 2 * kLanes;
  for (std::int64_t i = 0; i < count; i += kChains * kWordsOfChain) {
    hn::Vec<decltype(wide)> word0[kChains], word1[kChains], word2[kChains], word3[kChains];
    for (int c = 0; c < kChains; ++c) {
      word0[c] = hn::Iota(wide, 0) + hn::Set(wide, (first + i + c * kWordsOfChain) / 4);
      word1[c] = hn::ShiftRight<32>(word0[c]);
      word2[c] = hn::Set(wide, kUse);
      word3[c] = hn::Zero(wide);
    }
#pragma GCC unroll 10
    for (std::uint64_t round = 0; round < 10; ++round) {
      for (int c = 0; c < kChains; ++c) {
        const auto of_0 = hn::MulEven(hn::BitCast(kWords, word0[c]), hn::Set(kWords, 0xD2511F53));
        const auto of_2 = hn::MulEven(hn::BitCast(kWords, word2[c]), hn::Set(kWords, 0xCD9E8D57));
        word0[c] = hn::ShiftRight<32>(of_2) ^ word1[c] ^ hn::Set(wide, bits + round * 0x9E3779B9);
        word2[c] =
            hn::ShiftRight<32>(of_0) ^ word3[c] ^ hn::Set(wide, (bits >> 32) + round * 0xBB67AE85);
        word1[c] = of_2;
        word3[c] = of_0;
      }
    }
    const auto low = hn::Set(wide, UINT32_MAX);
    for (int c = 0; c < kChains; ++c) {
      hn::StoreInterleaved2((word0[c] & low) | hn::ShiftLeft<32>(word1[c]),
                            (word2[c] & low) | hn::ShiftLeft<32>(word3[c]), wide,
                            reinterpret_cast<std::uint64_t*>(&words[i + c * kWordsOfChain]));
    }
  }
#endif
}

void drop_run(const DropElements op, std::int64_t first, std::int64_t count) {
  alignas(std::uint64_t) Run<std::uint32_t> words;
  draw_words(op.key, first, count, words);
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
