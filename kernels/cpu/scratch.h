#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <new>

#include "rondo/core/error.h"

namespace rondo {

/// Uninitialised floats for one task's tiles, aligned to cache lines. They are one allocation
/// because malloc would hand many small ones back to the system, and fault them in again.
class Scratch {
 public:
  explicit Scratch(std::int64_t count) : data_(hwy::AllocateAligned<float>(count)), left_(count) {
    if (!data_) throw std::bad_alloc();
  }

  /// `count` should be a whole number of cache lines.
  float* take(std::int64_t count) {
    if (count > left_) throw Error("a CPU kernel needs more scratch memory than it reserved");
    left_ -= count;
    return data_.get() + left_;
  }

 private:
  hwy::AlignedFreeUniquePtr<float[]> data_;
  std::int64_t left_;
};

/// Added to a tile's row stride, so that a column's elements do not share a few cache sets.
constexpr std::int64_t kRowPadding = 16;

}  // namespace rondo
