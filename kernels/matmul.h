#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

/// A row-major matrix whose rows start `stride` elements apart.
struct MatrixOperand {
  const void* data;
  std::int64_t stride;
  /// It is stored as the transpose of the factor.
  bool transposed = false;
};

/// c [m, n] = a [m, k] b [k, n], or c += that. Sums are in fp32, never TF32, unless `sums_in_fp16`.
/// No size is 0.
struct Matmul {
  DType dtype;  // of a and b
  std::int64_t m, n, k;
  MatrixOperand a, b;
  void* c;
  std::int64_t c_stride;
  DType c_dtype;  // `dtype` or fp32
  bool accumulate = false;
  void* workspace = nullptr;  // set by `matmul`
  std::size_t workspace_bytes = 0;
  /// Needs a, b and c in fp16, and the CPU ignores it. `matmul` sets it if the context asks.
  bool sums_in_fp16 = false;
  /// So many products, whose matrices are contiguous and follow each other in a, b and c.
  std::int64_t batch = 1;
  /// Only the CPU takes a b that is narrower than `dtype`.
  DType b_dtype = dtype;
  /// See Context::Options. `matmul` sets it.
  bool is_decoding = false;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 2.0 * batch * m * n * k; }
};

/// The most of c that `multiply_on_this_thread` is good at.
constexpr std::int64_t kMaxTileRows = 1024;
constexpr std::int64_t kMaxTileColumns = 256;
/// For CPU kernels: one product, with no workspace.
void multiply_on_this_thread(const Matmul& tile);

/// Launches the product with its workspace. Sizes may be 0 here; if k is, c must be contiguous.
void matmul(Matmul product);

}  // namespace rondo
