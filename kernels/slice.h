#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "rondo/core/stream.h"
#include "rondo/kernels/walk.h"

// Differentiable ops that only move elements, of any dtype. They run in the current context, a
// negative `dimension` counts from the last, and each result is a new tensor, so that it is aligned
// like any other.

namespace rondo {

struct IndexRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// One piece for each range along `dimension`. They must rise and not overlap. Backward makes one
/// gradient for x, however many pieces there are.
std::vector<Tensor> slices(const Tensor& x, int dimension, std::span<const IndexRange> ranges);

/// Of at least one piece. They share a dtype, and all their sizes but that along `dimension`.
Tensor concatenate(std::span<const Tensor> pieces, int dimension,
                   std::string_view op = "concatenate");

/// Copies `rows` runs of `width` bytes. The strides are in bytes too.
struct CopyRows {
  const std::byte* from;
  std::int64_t from_stride;
  std::byte* to;
  std::int64_t to_stride;
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// to[column][row] = from[row][column], for each of a batch of matrices of any dtype. Strides are
/// in elements. The walk's rows are the matrices, and its arrays `from` and `to`.
struct TransposeMatrices {
  DType dtype;
  const void* from;
  std::int64_t from_stride;
  void* to;
  std::int64_t to_stride;
  std::int64_t rows, columns;
  Walk batch;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// out[i] = first + i step.
struct CountElements {
  std::int32_t* out;
  std::int64_t first, step, count;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Which elements of an array [outer, length, inner] make up one of [outer, count, inner].
struct Picks {
  /// [outer, count, inner], or [count] if `is_list`.
  const std::int32_t* index;
  bool is_list;
  std::int64_t outer, length, count, inner;

  /// The place in the first array of the second's element [i, j, k]. -1 if it is out of range.
  constexpr std::int64_t place(std::int64_t i, std::int64_t j, std::int64_t k) const {
    const std::int32_t picked = index[is_list ? j : (i * count + j) * inner + k];
    return picked >= 0 && picked < length ? (i * length + picked) * inner + k : -1;
  }
};

/// Of any dtype. An index out of range gives all ones.
struct GatherElements {
  DType dtype;
  const void* x;
  void* y;
  Picks picks;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Adds dy to its places in dx. Each line along `length` has one owner, which goes in order.
struct GatherBackward {
  const float* dy;
  float* dx;
  Picks picks;

  /// The lines [i, ., k] for k from `begin` to `end`.
  constexpr void add_lines(std::int64_t i, std::int64_t begin, std::int64_t end) const {
    for (std::int64_t j = 0; j < picks.count; ++j) {
      for (std::int64_t k = begin; k < end; ++k) {
        const std::int64_t place = picks.place(i, j, k);
        if (place >= 0) dx[place] += dy[(i * picks.count + j) * picks.inner + k];
      }
    }
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
