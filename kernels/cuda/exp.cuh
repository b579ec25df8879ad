#pragma once

#include <numbers>

namespace rondo {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// 2^x in one instruction. Results below 2^-126 are 0.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// As `__expf`, without the three instructions that it spends on results below 2^-126.
__device__ inline float fast_exp(float x) { return fast_exp2(x * kLog2E); }

/// The fast forms are good to a few units in the last place wherever the result is not negligible,
/// and give 0 where the exponential overflows.
__device__ inline float fast_sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

}  // namespace rondo
