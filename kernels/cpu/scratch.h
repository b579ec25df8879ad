#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace rondo {

/// Uninitialised floats for a thread's tiles, aligned to cache lines.
class Scratch {
 public:
  explicit Scratch(std::int64_t count)
      : data_(hwy::AllocateAligned<float>(std::max<std::int64_t>(count, 1))) {
    if (!data_) throw std::bad_alloc();
  }

  float* data() const { return data_.get(); }

 private:
  hwy::AlignedFreeUniquePtr<float[]> data_;
};

/// Added to a tile's row stride, so that a column's elements do not share a few cache sets.
constexpr std::int64_t kRowPadding = 16;

}  // namespace rondo
