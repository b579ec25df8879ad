#pragma once

#include <algorithm>
#include <cstdint>

namespace rondo {

/// The elements from `begin` up to `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  /// The part of it that lies in `bounds`.
  constexpr Range within(Range bounds) const {
    return {std::clamp(begin, bounds.begin, bounds.end), std::clamp(end, bounds.begin, bounds.end)};
  }
  constexpr Range moved_by(std::int64_t distance) const {
    return {begin + distance, end + distance};
  }
};

}  // namespace rondo
