#include "rondo/kernels/linear.h"

#include "rondo/kernels/matmul.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {
namespace {

void linear_backward(Gradients& gradients, const Tensor& x, const Tensor& weight,
                     const Tensor& bias) {
  const Tensor& dy = gradients.of_output();
  const DType dtype = weight.dtype();
  const std::int64_t rows = rows_of(dy);
  const std::int64_t out = weight.size(0);
  const std::int64_t in = weight.size(1);
  if (gradients.wants(0)) {
    Tensor dx = empty(with_width(dy, in), dtype);
    matmul({.dtype = dtype,
            .m = rows,
            .n = in,
            .k = out,
            .a = {address_of(dy), out},
            .b = {address_of(weight), in},
            .c = address_of(dx),
            .c_stride = in,
            .c_dtype = dtype});
    gradients.add(0, std::move(dx));
  }
  if (const Tensor dweight = gradients.sink(1, weight); dweight.defined()) {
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
  check_floats("linear", x, {&weight, &bias});
  RONDO_CHECK(weight.rank() == 2 && weight.size(1) == x.size(-1),
              "linear: x has the shape {}, so weight must be [out, {}], not {}",
              to_string(x.shape()), x.size(-1), to_string(weight.shape()));
  const std::int64_t rows = rows_of(x);
  const std::int64_t out = weight.size(0);
  const std::int64_t in = weight.size(1);
  if (bias.defined()) check_shape("linear", "bias", bias, {out});

  Tensor y = empty(with_width(x, out), x.dtype());
  record({&x, &weight, &bias}, {&y},
         [saved = requires_grad(weight) ? x : Tensor(), weight, bias](Gradients& gradients) {
           linear_backward(gradients, saved, weight, bias);
         });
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
          .accumulate = bias.defined()});
  return y;
}

}  // namespace rondo
