#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

/// sum = x + residual, rounded to the dtype; y = sum * inverse_rms(sum) * weight.
struct RmsNormForward {
  DType dtype;
  const void* x;         // [rows, width]
  const void* residual;  // may be null, and then so is `sum`
  const void* weight;    // [width]
  void* sum;
  void* y;
  float* inverse_rms;  // [rows]
  std::int64_t rows, width;
  float eps;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// dx = dsum + the gradient through y. Adds the weight's gradient to dweight.
struct RmsNormBackward {
  DType dtype;
  const void* sum;  // what was normalised
  const void* weight;
  const float* inverse_rms;
  const void* dy;
  const void* dsum;  // may be null
  void* dx;
  float* dweight;   // may be null, and then so is `partials`
  float* partials;  // workspace [partial_sums(rows), width]
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
