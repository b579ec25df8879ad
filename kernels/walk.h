#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "rondo/core/tensor.h"

namespace rondo {

/// How a kernel finds the elements of up to three arrays while it writes its output in order, as
/// `rows` of `width`. Dimensions are merged wherever all arrays allow it, so that tensors of one
/// shape are a single row. Strides are in elements, and are 0 where an array is broadcast.
struct Walk {
  static constexpr int kArrays = 3;
  static constexpr int kMaxRank = 7;
  using Offsets = std::array<std::int64_t, kArrays>;

  std::int64_t rows = 1, width = 1;
  /// Along a row.
  Offsets steps{};
  /// The dimensions that the rows span, the innermost first.
  int rank = 0;
  std::array<std::int64_t, kMaxRank> sizes{};
  std::array<Offsets, kMaxRank> strides{};

  constexpr std::int64_t count() const { return rows * width; }

  /// Where the row starts in each array.
  constexpr Offsets offsets(std::int64_t row) const {
    Offsets sums{};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < kMaxRank; ++i) {
      if (i >= rank) break;
      const std::int64_t outer = i + 1 < rank ? row / sizes[i] : 0;
      for (int array = 0; array < kArrays; ++array)
        sums[array] += (row - outer * sizes[i]) * strides[i][array];
      row = outer;
    }
    return sums;
  }
};

/// Over an output of `shape`. Each array has a stride for each of its dimensions.
Walk walk_with_strides(const Shape& shape, std::span<const Shape> strides);
/// The same for row-major arrays whose shapes broadcast to it.
Walk walk_of(const Shape& shape, std::initializer_list<Shape> arrays);
/// Of a row-major array, as it is broadcast to `rank` dimensions.
Shape strides_of(const Shape& shape, std::size_t rank);

}  // namespace rondo
