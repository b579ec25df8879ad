#pragma once

#include <algorithm>
#include <array>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/walk.h"

// The element-wise kernels make their output in runs that stay in L1. Each input's part of a run is
// first made contiguous, so their loops know nothing of broadcasting.

namespace rondo {

constexpr std::int64_t kElementsPerPiece = 1 << 15;
constexpr std::int64_t kRun = 1024;
/// A multiple of the floats in every instruction set's vector.
constexpr std::int64_t kMostLanes = 16;

template <class T>
using Run = std::array<T, kRun>;

/// Calls `body(first, count)` on each run, on all threads.
template <class Body>
void for_each_run(std::int64_t count, const Body& body) {
  parallel_for(count, kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    for (; begin < end; begin += kRun) body(begin, std::min(kRun, end - begin));
  });
}

/// One of a walk's arrays. If `data` is null, each element has the lowest bytes of `bits`.
struct WalkedArray {
  const Walk& walk;
  int index;
  const void* data;
  DType dtype;
  std::uint64_t bits = 0;
};

/// Its elements for `count` of the output's from `first` on: in place, or else in `buffer`.
const void* read_run(const WalkedArray& array, std::int64_t first, std::int64_t count,
                     void* buffer);
/// The same in fp32, and readable up to a multiple of kMostLanes.
const float* read_floats(const WalkedArray& array, std::int64_t first, std::int64_t count,
                         Run<float>& buffer);

}  // namespace rondo
