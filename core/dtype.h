#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rondo {

enum class DType : std::uint8_t { fp32, bf16, fp16, fp64, int8, uint8, int16, int32, int64 };

std::size_t size_of(DType dtype);
bool is_floating(DType dtype);
/// The enumerator's own name, such as "bf16".
std::string_view to_string(DType dtype);

/// The dtype whose elements are the C++ type T.
template <class T>
constexpr DType dtype_of() = delete;
// clang-format off
template <> constexpr DType dtype_of<float>() { return DType::fp32; }
template <> constexpr DType dtype_of<double>() { return DType::fp64; }
template <> constexpr DType dtype_of<std::int8_t>() { return DType::int8; }
template <> constexpr DType dtype_of<std::uint8_t>() { return DType::uint8; }
template <> constexpr DType dtype_of<std::int16_t>() { return DType::int16; }
template <> constexpr DType dtype_of<std::int32_t>() { return DType::int32; }
template <> constexpr DType dtype_of<std::int64_t>() { return DType::int64; }
// clang-format on

}  // namespace rondo
