#include "rondo/kernels/rms_norm.h"

#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {
namespace {

void rms_norm_backward(Gradients& gradients, const Tensor& sum, const Tensor& weight,
                       const Tensor& inverse_rms) {
  const Tensor& dsum = gradients.of_output(0);
  const Tensor& dy = gradients.of_output(1);
  Tensor dx = dsum;
  if (dy.defined()) {
    const std::int64_t rows = rows_of(sum);
    dx = empty(sum.shape(), sum.dtype());
    const Tensor dweight = gradients.sink(2, weight);
    const Tensor partials =
        dweight.defined() ? empty({partial_sums(rows), sum.size(-1)}, DType::fp32) : Tensor();
    launch(RmsNormBackward{sum.dtype(), address_of(sum), address_of(weight),
                           address_of<float>(inverse_rms), address_of(dy), address_of(dsum),
                           address_of(dx), address_of<float>(dweight), address_of<float>(partials),
                           rows, sum.size(-1)});
  }
  gradients.add(0, dx);
  gradients.add(1, dx);
}

}  // namespace

ResidualNorm residual_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                               float eps) {
  check_floats("rms_norm", x, {&residual, &weight});
  check_shape("rms_norm", "weight", weight, {x.size(-1)});
  if (residual.defined()) check_shape("rms_norm", "residual", residual, x.shape());

  ResidualNorm result{residual.defined() ? empty(x.shape(), x.dtype()) : x,
                      empty(x.shape(), x.dtype())};
  const Tensor inverse_rms = empty({rows_of(x)}, DType::fp32);
  launch(RmsNormForward{x.dtype(), address_of(x), address_of(residual), address_of(weight),
                        residual.defined() ? address_of(result.sum) : nullptr,
                        address_of(result.normed), address_of<float>(inverse_rms), rows_of(x),
                        x.size(-1), eps});
  record({&x, &residual, &weight}, {&result.sum, &result.normed},
         [sum = result.sum, weight, inverse_rms](Gradients& gradients) {
           rms_norm_backward(gradients, sum, weight, inverse_rms);
         });
  return result;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps) {
  return residual_rms_norm(x, {}, weight, eps).normed;
}

}  // namespace rondo
