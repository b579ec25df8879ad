#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

// The bias's part of `linear`; the products are Matmul's.

namespace rondo {

/// Sets every row of out [rows, width] to bias [width].
struct BiasForward {
  DType dtype;
  const void* bias;
  void* out;
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Adds the sum of the rows of dy [rows, width] to dbias [width].
struct BiasBackward {
  DType dtype;
  const void* dy;
  float* dbias;
  float* partials;  // workspace [partial_sums(rows), width]
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
