#include "rondo/kernels/linear.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/matmul.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {
namespace {

void linear_backward(Gradients& gradients, const Tensor& x, const Weights& weights,
                     const Tensor& bias) {
  const Tensor& dy = gradients.of_output();
  const DType dtype = weights.dtype();
  const std::int64_t rows = rows_of(dy);
  const std::int64_t out = weights.shape()[0];
  const std::int64_t in = weights.shape()[1];
  if (gradients.wants(0)) {
    Tensor dx = empty(with_width(dy, in), dtype);
    const Tensor weight = weights.as_factor();
    matmul({.dtype = dtype,
            .m = rows,
            .n = in,
            .k = out,
            .a = {address_of(dy), out},
            .b = {address_of(weight), in},
            .c = address_of(dx),
            .c_stride = in,
            .c_dtype = dtype,
            .b_dtype = weight.dtype()});
    gradients.add(0, std::move(dx));
  }
  if (const Tensor dweight = gradients.sink(1, weights.plain()); dweight.defined()) {
    matmul({.dtype = dtype,
            .m = out,
            .n = in,
            .k = rows,
            .a = {address_of(dy), out, true},
            .b = {address_of(x), in},
            .c = address_of(dweight),
            .c_stride = in,
            .c_dtype = DType::fp32,
            .accumulate = true});
  }
  if (const Tensor dbias = gradients.sink(2, bias); dbias.defined()) {
    const Tensor partials = empty({partial_sums(rows), out}, DType::fp32);
    launch(BiasBackward{dtype, address_of(dy), address_of<float>(dbias),
                        address_of<float>(partials), rows, out});
  }
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return project(x, weight, bias);
}

Tensor project(const Tensor& x, const Weights& weights, const Tensor& bias) {
  const Tensor& plain = weights.plain();
  check_floats("linear", x, {&plain, &bias});
  RONDO_CHECK(weights.shape().size() == 2 && weights.shape()[1] == x.size(-1),
              "linear: x has the shape {}, so weight must be [out, {}], not {}",
              to_string(x.shape()), x.size(-1), to_string(weights.shape()));
  RONDO_CHECK(weights.dtype() == x.dtype(), "linear: x is {}, and the weight is {}",
              to_string(x.dtype()), to_string(weights.dtype()));
  const std::int64_t rows = rows_of(x);
  const std::int64_t out = weights.shape()[0];
  const std::int64_t in = weights.shape()[1];
  if (bias.defined()) check_shape("linear", "bias", bias, {out});

  Tensor y = empty(with_width(x, out), x.dtype());
  record({&x, &plain, &bias}, {&y},
         [saved = requires_grad(plain) ? x : Tensor(), weights, bias](Gradients& gradients) {
           linear_backward(gradients, saved, weights, bias);
         });
  const Tensor weight = weights.as_factor();
  if (bias.defined()) launch(BiasForward{x.dtype(), address_of(bias), address_of(y), rows, out});
  matmul({.dtype = x.dtype(),
          .m = rows,
          .n = out,
          .k = in,
          .a = {address_of(x), in},
          .b = {address_of(weight), in, true},
          .c = address_of(y),
          .c_stride = out,
          .c_dtype = x.dtype(),
          .accumulate = bias.defined(),
          .b_dtype = weight.dtype()});
  return y;
}

}  // namespace rondo
