#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

// Products for groups of rows, one group for each expert. The groups' sizes are on the device, and
// any may be 0. Every matrix is contiguous, and no other size is 0.

namespace rondo {

struct Groups {
  /// [count + 1]: group g is the rows from offsets[g] to offsets[g + 1].
  const std::int32_t* offsets;
  std::int64_t count;
  /// An upper bound on the rows of all these groups, and what they are likely to have.
  std::int64_t most_rows;
  double likely_rows;
};

/// c [rows, n] = a [rows, k] b[g] + bias[g] for each group g, or c += that.
struct GroupedMatmul {
  DType dtype;
  Groups groups;
  std::int64_t n, k;
  const void* a;
  const void* b;  // [groups, k, n], or transposed [groups, n, k]
  bool b_transposed;
  void* c;
  const void* bias = nullptr;  // [groups, n]
  bool accumulate = false;
  /// As in Matmul.
  DType b_dtype = dtype;
  bool is_decoding = false;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 2 * groups.likely_rows * n * k; }
};

/// c[g] [m, n] += a' b, over the group's rows of a [rows, m] and b [rows, n].
struct GroupedGradient {
  DType dtype;
  Groups groups;
  std::int64_t m, n;
  const void* a;
  const void* b;
  float* c;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 2 * groups.likely_rows * m * n; }
};

/// sums[g] [width] += the group's rows of `rows`.
struct GroupedRowSums {
  DType dtype;
  Groups groups;
  std::int64_t width;
  const void* rows;
  float* sums;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
