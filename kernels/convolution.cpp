#include "rondo/kernels/convolution.h"

#include "rondo/core/arena.h"
#include "rondo/core/elementwise.h"
#include "rondo/kernels/layer_ops.h"
#include "rondo/kernels/linear.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

std::int64_t cpu_workspace_bytes(const Conv& conv, ConvPass pass) {
  const bool is_back = pass == ConvPass::backward_data;
  const std::int64_t depth = conv.taps() * (is_back ? conv.group_out() : conv.group_in());
  const std::int64_t columns =
      round_up(is_back ? conv.group_in() : conv.group_out(), Conv::kColumnMultiple);
  const std::int64_t copies = pass == ConvPass::backward_weight ? conv.gradient_slices() : 1;
  return copies * conv.groups * depth * columns * 4;
}

// What cuDNN will ask for is not known without a GPU, so this is an allowance: the weights with
// their channels last, indices or partial sums, and copies of the operands where tensor cores
// cannot take them as they are.
std::int64_t cuda_workspace_bytes(const Conv& conv, ConvPass pass) {
  const auto size = static_cast<std::int64_t>(size_of(conv.dtype));
  const std::int64_t in = round_up(conv.group_in(), 8);
  const std::int64_t out = round_up(conv.group_out(), 8);
  const std::int64_t weights = conv.groups * out * in * conv.taps();
  std::int64_t bytes = 2 * weights * size + kMiB / 4 + 8 * conv.out_pixels();
  if (conv.dtype == DType::fp32 || in != conv.group_in() || out != conv.group_out())
    bytes += conv.groups * (conv.in_pixels() * in + conv.out_pixels() * out) * size;
  if (pass == ConvPass::backward_weight)
    bytes += 4 * weights + std::min(64 * kMiB, 4 * weights * ceil_div(conv.out_pixels(), 32));
  return bytes;
}

template <class Kernel>
void launch_pass(ConvPass pass, Kernel kernel) {
  if (kernel.conv.images == 0) return;
  kernel.conv.workspace_bytes = conv_workspace_bytes(kernel.conv, pass);
  const Tensor workspace = empty({kernel.conv.workspace_bytes}, DType::uint8);
  kernel.conv.workspace = address_of(workspace);
  launch(kernel);
}

void conv2d_backward(Gradients& gradients, const Conv& conv, const Tensor& x, const Tensor& weight,
                     const Tensor& bias) {
  const Tensor& dy = gradients.of_output();
  if (const Tensor dweight = gradients.sink(1, weight); dweight.defined()) {
    launch_pass(ConvPass::backward_weight, ConvBackwardWeight{conv, address_of(x), address_of(dy),
                                                              address_of<float>(dweight)});
  }
  if (const Tensor dbias = gradients.sink(2, bias); dbias.defined()) {
    const Tensor partials = empty({partial_sums(rows_of(dy)), conv.out_channels}, DType::fp32);
    launch(BiasBackward{conv.dtype, address_of(dy), address_of<float>(dbias),
                        address_of<float>(partials), rows_of(dy), conv.out_channels});
  }
  if (gradients.wants(0)) {
    Tensor dx = empty({conv.images, conv.height.in, conv.width.in, conv.in_channels}, conv.dtype);
    launch_pass(ConvPass::backward_data,
                ConvBackwardData{conv, address_of(dy), address_of(weight), address_of(dx)});
    gradients.add(0, std::move(dx));
  }
}

Conv checked_conv(const Tensor& x, const Tensor& weight, const Conv2dOptions& options) {
  constexpr std::int64_t kLargest = 1 << 20;
  RONDO_CHECK(weight.defined(), "conv2d: weight is missing");
  const auto shapes = [&] {
    return fmt::format("conv2d: x has the shape {} and weight {}", to_string(x.shape()),
                       to_string(weight.shape()));
  };
  RONDO_CHECK(x.rank() == 4 && weight.rank() == 4 && weight.numel() > 0,
              "{}, expected [batch, height, width, channels] and [out, channels / groups, height, "
              "width]",
              shapes());
  const std::int64_t groups = options.groups;
  RONDO_CHECK(groups > 0 && weight.size(0) % groups == 0,
              "{}, whose {} filters do not make {} groups", shapes(), weight.size(0), groups);
  const std::int64_t channels = weight.size(1) * groups;
  RONDO_CHECK(x.size(3) == channels, "{}, which takes {} channels, in x's last dimension{}",
              shapes(), channels, x.size(1) == channels ? ". Use permute(x, {0, 2, 3, 1})." : "");
  const Conv conv{x.dtype(),
                  x.size(0),
                  channels,
                  weight.size(0),
                  groups,
                  {x.size(1), weight.size(2), options.stride.height, options.padding.height,
                   options.dilation.height},
                  {x.size(2), weight.size(3), options.stride.width, options.padding.width,
                   options.dilation.width}};
  for (const ConvAxis& axis : {conv.height, conv.width}) {
    RONDO_CHECK(axis.stride > 0 && axis.dilation > 0 && axis.padding >= 0 &&
                    std::max({axis.stride, axis.dilation, axis.padding}) <= kLargest,
                "conv2d: stride and dilation go from 1 and padding from 0, up to {}, but they are "
                "{}, {} and {}",
                kLargest, axis.stride, axis.dilation, axis.padding);
    RONDO_CHECK(axis.in > 0 && axis.in + 2 * axis.padding >= axis.span(),
                "{}: the kernel spans {} pixels, but the image has {} and a padding of {}",
                shapes(), axis.span(), axis.in, axis.padding);
  }
  return conv;
}

}  // namespace

std::int64_t conv_workspace_bytes(const Conv& conv, ConvPass pass) {
  return round_up(std::max(cpu_workspace_bytes(conv, pass), cuda_workspace_bytes(conv, pass)),
                  kAlignment);
}

#if !RONDO_CUDA
std::string cudnn_problem() { return "this build has no CUDA"; }
#endif

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const Conv2dOptions& options) {
  check_floats("conv2d", x, {&weight, &bias});
  const Conv conv = checked_conv(x, weight, options);
  if (bias.defined()) check_shape("conv2d", "bias", bias, {conv.out_channels});

  Tensor y =
      empty({conv.images, conv.height.out(), conv.width.out(), conv.out_channels}, conv.dtype);
  record({&x, &weight, &bias}, {&y},
         [conv, saved = requires_grad(weight) ? x : Tensor(), weight, bias](Gradients& gradients) {
           conv2d_backward(gradients, conv, saved, weight, bias);
         });
  launch_pass(ConvPass::forward, ConvForward{conv, address_of(x), address_of(weight),
                                             address_of(bias), address_of(y)});
  return y;
}

}  // namespace rondo
