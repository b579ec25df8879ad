#pragma once

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/stream.h"
#include "rondo/core/tensor.h"

namespace rondo {

/// Rounds the fp32 `sum` into `gradient`, which may be `sum` itself, and writes the sum of the
/// rounded values' squares: one fp64 number, not finite if any value is not. Runs in the current
/// context.
void finish_gradient(const Tensor& sum, const Tensor& gradient, const Tensor& sum_of_squares);

/// Squares are added in double, in an order that depends on `count` alone.
struct FinishGradient {
  const float* sum;
  DType dtype;
  void* gradient;    // not written if it is `sum`
  double* partials;  // workspace [partial_count(count)]
  double* sum_of_squares;
  std::int64_t count;

  static constexpr std::int64_t partial_count(std::int64_t elements) {
    return std::clamp<std::int64_t>(ceil_div(elements, 8192), 1, 2048);
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
