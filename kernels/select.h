#pragma once

#include <limits>
#include <type_traits>

#include "rondo/core/stream.h"
#include "rondo/kernels/walk.h"

// The element-wise kernels that also take masks and integers.

namespace rondo {

/// An array, or if that is null, one element that stands for all.
struct ElementSource {
  const void* data = nullptr;
  /// The element's, in the lowest bytes.
  std::uint64_t bits = 0;
};

/// out = mask ? a : b, of any dtype. With no mask it copies a. The walk is over a, b and the mask.
struct SelectElements {
  DType dtype;
  ElementSource a, b;
  const std::uint8_t* mask;
  void* out;
  Walk walk;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// A comparison, as its answer to each way in which two numbers can stand.
struct Relation {
  bool less, equal, greater, unordered;

  template <class T>
  constexpr bool holds(T a, T b) const {
    const bool is_less = a < b;
    const bool is_equal = a == b;
    const bool is_greater = a > b;
    return (less & is_less) | (equal & is_equal) | (greater & is_greater) |
           (unordered & !(is_less | is_equal | is_greater));
  }
};

/// out = 1 where the relation holds, else 0. The walk is over a and b.
struct CompareElements {
  Relation relation;
  DType dtype;
  ElementSource a, b;
  std::uint8_t* out;
  Walk walk;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// A cast of which at least one side is uint8, int32 or int64.
struct ConvertElements {
  DType from_dtype;
  const void* from;
  DType to_dtype;
  void* to;
  std::int64_t count;

  /// As static_cast, but defined for every float.
  template <class To, class From>
  static constexpr To converted(From value) {
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
      constexpr To kLeast = std::numeric_limits<To>::min();
      constexpr To kMost = std::numeric_limits<To>::max();
      if (value >= static_cast<From>(kMost)) return kMost;
      if (value <= static_cast<From>(kLeast)) return kLeast;
      return value > static_cast<From>(kLeast) ? static_cast<To>(value) : To{0};
    } else {
      return static_cast<To>(value);
    }
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Calls `body` with a value of the type that holds uint8, int32 or int64.
template <class Body>
void with_integer_type(DType dtype, const Body& body) {
  if (dtype == DType::uint8) return body(std::uint8_t{});
  if (dtype == DType::int32) return body(std::int32_t{});
  body(std::int64_t{});
}

/// Calls `body` with a value of the unsigned type that is as wide as `dtype`.
template <class Body>
void with_word_type(DType dtype, const Body& body) {
  if (size_of(dtype) == 1) return body(std::uint8_t{});
  if (size_of(dtype) == 2) return body(std::uint16_t{});
  if (size_of(dtype) == 4) return body(std::uint32_t{});
  body(std::uint64_t{});
}

}  // namespace rondo
