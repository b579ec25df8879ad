#include "rondo/core/elementwise.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"

namespace rondo {

Tensor add(const Tensor& a, const Tensor& b) {
  check_floats("add", a, {&b});
  check_shape("add", "b", b, a.shape());
  Tensor sum = empty(a.shape(), a.dtype());
  sum_into(sum, a, b);
  const auto backward = [](Gradients& gradients) {
    gradients.add(0, gradients.of_output());
    gradients.add(1, gradients.of_output());
  };
  record({&a, &b}, {&sum}, backward, Saves::nothing);
  return sum;
}

}  // namespace rondo
