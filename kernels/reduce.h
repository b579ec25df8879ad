#pragma once

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/stream.h"

namespace rondo {

enum class Reducer { sum, max, min };

/// One pass of a reduction: x [outer, length, inner] becomes out [outer, parts(), inner], where a
/// part covers `part_length()` entries. Passes follow each other until one part is left, so a long
/// dimension spreads over the threads, and its sum is nearly as accurate as a pairwise one.
struct ReduceParts {
  Reducer reducer;
  DType dtype;
  const void* x;
  /// The last pass's `indices`. Null in the first.
  const std::int32_t* x_indices;
  float* out;
  /// Of the first NaN, or else of the first extreme. Null for a sum.
  std::int32_t* indices;
  std::int64_t outer, length, inner;
  /// Of a sum.
  float divisor = 1;

  constexpr std::int64_t part_length() const {
    return inner == 1 ? 4096 : length <= 128 ? 128 : 32;
  }
  constexpr std::int64_t parts() const {
    return std::max<std::int64_t>(ceil_div(length, part_length()), 1);
  }

  /// A minimum is the maximum of the negatives.
  constexpr float sign() const { return reducer == Reducer::min ? -1 : 1; }

  /// Writes out[place], given the largest of sign() x[i, ., k] and where along `length` that is.
  constexpr void store_extreme(std::int64_t place, float value, std::int64_t i, std::int64_t entry,
                               std::int64_t k) const {
    out[place] = sign() * value;
    indices[place] = x_indices != nullptr ? x_indices[(i * length + entry) * inner + k]
                                          : static_cast<std::int32_t>(entry);
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
