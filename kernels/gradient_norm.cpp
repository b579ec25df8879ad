#include "rondo/kernels/gradient_norm.h"

#include "rondo/core/launch.h"

namespace rondo {

void finish_gradient(const Tensor& sum, const Tensor& gradient, const Tensor& sum_of_squares) {
  const Tensor partials = empty({FinishGradient::partial_count(sum.numel())}, DType::fp64);
  launch(FinishGradient{address_of<float>(sum), gradient.dtype(), address_of(gradient),
                        address_of<double>(partials), address_of<double>(sum_of_squares),
                        sum.numel()});
}

}  // namespace rondo
