#include "rondo/kernels/short_conv.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {

Tensor short_conv(const Tensor& x, const Tensor& weight, const Tensor& positions) {
  constexpr std::string_view kName = "short_conv";
  check_floats(kName, x, {&weight});
  check_indices(kName, "positions", positions);
  check_shape(kName, "x", x, {positions.numel(), x.size(-1)});
  check_shape(kName, "weight", weight, {weight.size(0), x.size(1)});

  Tensor y = empty(x.shape(), x.dtype());
  const ShortConv op{x.dtype(),
                     x.size(0),
                     x.size(1),
                     weight.size(0),
                     address_of<std::int32_t>(positions),
                     address_of(x),
                     address_of(weight),
                     address_of(y)};
  record({&x, &weight}, {&y}, [op, x, weight, positions](Gradients& gradients) {
    ShortConv own = op;
    own.y = address_of(gradients.of_output());
    if (const Tensor dweight = gradients.sink(1, weight); dweight.defined()) {
      const Tensor partials = empty({partial_sums(op.tokens), op.taps, op.width}, DType::fp32);
      launch(ShortConvGradient{own, address_of<float>(dweight), address_of<float>(partials)});
    }
    if (!gradients.wants(0)) return;
    Tensor dx = empty(x.shape(), x.dtype());
    own.x = std::exchange(own.y, address_of(dx));
    own.is_backwards = true;
    launch(own);
    gradients.add(0, std::move(dx));
  });
  launch(op);
  return y;
}

}  // namespace rondo
