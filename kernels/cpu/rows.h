#pragma once

#include <algorithm>
#include <cstdint>

#include "rondo/core/numeric.h"
#include "rondo/kernels/partial_sums.h"

// How the kernels that work row by row divide their rows among threads.

namespace rondo {

/// Enough rows to be worth handing to a thread.
constexpr std::int64_t rows_per_piece(std::int64_t width) {
  constexpr std::int64_t kElementsPerPiece = 1 << 15;
  return ceil_div(kElementsPerPiece, std::max<std::int64_t>(width, 1));
}

/// The same, for pieces that each make one of at most `partial_sums(rows)` partial sums.
constexpr std::int64_t rows_per_partial_sum(std::int64_t rows, std::int64_t width) {
  return std::max(rows_per_piece(width), ceil_div(rows, partial_sums(rows)));
}

/// Adds up `count` rows of `partials`, in order and in the first one's place, and adds the total to
/// out [width]. Does nothing if `out` is null.
inline void add_partial_sums(float* partials, std::int64_t count, std::int64_t stride, float* out,
                             std::int64_t width) {
  if (out == nullptr || count == 0) return;
  for (std::int64_t row = 1; row < count; ++row) {
    for (std::int64_t i = 0; i < width; ++i) partials[i] += partials[row * stride + i];
  }
  for (std::int64_t i = 0; i < width; ++i) out[i] += partials[i];
}

}  // namespace rondo
