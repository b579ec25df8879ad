#include "rondo/kernels/gradient_norm.h"

#include "rondo/core/context.h"

namespace rondo {

Tensor finish_gradient(const Tensor& sum, const Tensor& gradient) {
  Tensor sum_of_squares = empty({}, DType::fp64);
  const Tensor partials = empty({FinishGradient::partial_count(sum.numel())}, DType::fp64);
  launch(FinishGradient{address_of<float>(sum), gradient.dtype(), address_of(gradient),
                        address_of<double>(partials), address_of<double>(sum_of_squares),
                        sum.numel()});
  return sum_of_squares;
}

}  // namespace rondo
