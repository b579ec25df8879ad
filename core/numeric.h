#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "rondo/core/dtype.h"

namespace rondo {

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

/// Whether kernels compute in it: fp32, bf16 or fp16.
constexpr bool is_compute_dtype(DType dtype) {
  return dtype == DType::fp32 || dtype == DType::bf16 || dtype == DType::fp16;
}

/// The address of element `index` of an array of `dtype`.
inline void* element_at(void* data, DType dtype, std::int64_t index) {
  return static_cast<std::byte*>(data) + index * static_cast<std::int64_t>(size_of(dtype));
}
inline const void* element_at(const void* data, DType dtype, std::int64_t index) {
  return element_at(const_cast<void*>(data), dtype, index);
}

/// Converts between compute dtypes with SIMD on the calling thread, rounding to nearest even.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, std::int64_t count);

/// An fp32 master weight, stored as its bf16 rounding (halves go away from zero) and what is left.
struct SplitFloat {
  std::uint16_t high;
  std::int16_t low;
};

constexpr SplitFloat split_float(float value) {
  std::uint32_t bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) bits = 0x7FC00000U;  // some NaNs would round to zero
  return {static_cast<std::uint16_t>((bits + 0x8000U) >> 16), static_cast<std::int16_t>(bits)};
}

constexpr float join_float(SplitFloat parts) {
  return std::bit_cast<float>((std::uint32_t{parts.high} << 16) +
                              static_cast<std::uint32_t>(std::int32_t{parts.low}));
}

}  // namespace rondo
