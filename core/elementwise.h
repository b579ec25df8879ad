#pragma once

#include "rondo/core/stream.h"
#include "rondo/core/tensor.h"

// The few operations that autograd itself needs. They run in the current context, on compute
// dtypes, and record no gradient.

namespace rondo {

Tensor zeros(Shape shape, DType dtype);
Tensor full(Shape shape, DType dtype, float value);
/// Always a new tensor.
Tensor cast(const Tensor& tensor, DType dtype);
/// out = a + b, in fp32 and rounded once. `out` has a's dtype, and may be `a`.
void sum_into(const Tensor& out, const Tensor& a, const Tensor& b);

struct Fill {
  DType dtype;
  void* out;
  float value;
  std::int64_t count;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct Cast {
  DType from_dtype;
  const void* from;
  DType to_dtype;
  void* to;
  std::int64_t count;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct Sum {
  DType dtype = DType::fp32;  // of `a` and `out`, which may be the same
  const void* a;
  const void* b;
  DType b_dtype = DType::fp32;
  void* out;
  std::int64_t count;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
