#pragma once

#include <algorithm>

#include "rondo/core/numeric.h"

namespace rondo {

/// How many partial sums a reduction over `rows` rows may make before it adds them in order. It
/// depends on the shape alone, and so does the result.
constexpr std::int64_t partial_sums(std::int64_t rows) {
  return std::clamp<std::int64_t>(ceil_div(rows, 8), 1, 512);
}

}  // namespace rondo
