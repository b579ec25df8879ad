#pragma once

#include <cstdint>

namespace rondo {

/// `length` rows that start `stride` elements apart, such as one head of one sequence.
template <class T>
struct StridedRows {
  T* data;
  std::int64_t stride;
  int length;

  __device__ T* operator[](int row) const { return data + row * stride; }
};

}  // namespace rondo
