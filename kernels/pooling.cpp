#include "rondo/kernels/pooling.h"

#include "rondo/kernels/layer_ops.h"
#include "rondo/kernels/operands.h"

namespace rondo {
namespace {

constexpr std::int64_t kLargestSide = 1 << 30;
constexpr std::int64_t kLargestWindow = 4096;  // fp32 holds every place in it

void check_images(std::string_view op, const Tensor& x) {
  check_floats(op, x);
  RONDO_CHECK(x.rank() == 4 && std::min(x.size(1), x.size(2)) > 0 &&
                  std::max(x.size(1), x.size(2)) <= kLargestSide,
              "{}: x has the shape {}, expected [batch, height, width, channels]", op,
              to_string(x.shape()));
}

Tensor pool(const Tensor& x, PoolKind kind, const PoolAxis& height, const PoolAxis& width) {
  Tensor y = empty({x.size(0), height.out, width.out, x.size(3)}, x.dtype());
  const Tensor winners = kind == PoolKind::max ? empty(y.shape(), DType::fp32) : Tensor();
  const Pool op{x.dtype(), kind, x.size(0), x.size(3), height, width, address_of<float>(winners)};
  if (y.numel() > 0) launch(PoolForward{op, address_of(x), address_of(y)});
  record(
      {&x}, {&y},
      [op, winners, shape = x.shape()](Gradients& gradients) {
        Tensor dx = empty(shape, op.dtype);
        if (dx.numel() > 0)
          launch(PoolBackward{op, address_of(gradients.of_output()), address_of(dx)});
        gradients.add(0, std::move(dx));
      },
      winners.defined() ? Saves::tensors : Saves::nothing);
  return y;
}

Tensor pool_evenly(std::string_view op, const Tensor& x, PoolKind kind, Size2d kernel,
                   const Pool2dOptions& options) {
  check_images(op, x);
  const auto axis = [&](std::int64_t in, std::int64_t size, std::int64_t stride,
                        std::int64_t padding) {
    if (stride == 0) stride = size;
    RONDO_CHECK(std::min(size, stride) > 0 && std::max(size, stride) <= kLargestWindow,
                "{}: the kernel's size and stride go from 1 to {}, but they are {} and {}", op,
                kLargestWindow, size, stride);
    RONDO_CHECK(padding >= 0 && padding <= size / 2,
                "{}: the padding goes from 0 to half the kernel's size of {}, but it is {}", op,
                size, padding);
    RONDO_CHECK(in + 2 * padding >= size,
                "{}: x has the shape {}, too small for a kernel of {} with a padding of {}", op,
                to_string(x.shape()), size, padding);
    return PoolAxis{static_cast<int>(in), static_cast<int>((in + 2 * padding - size) / stride + 1),
                    static_cast<int>(size), static_cast<int>(stride), static_cast<int>(padding)};
  };
  const Size2d stride = options.stride;
  const PoolAxis height = axis(x.size(1), kernel.height, stride.height, options.padding.height);
  return pool(x, kind, height, axis(x.size(2), kernel.width, stride.width, options.padding.width));
}

}  // namespace

Tensor max_pool2d(const Tensor& x, Size2d kernel_size, const Pool2dOptions& options) {
  return pool_evenly("max_pool2d", x, PoolKind::max, kernel_size, options);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel_size, const Pool2dOptions& options) {
  const PoolKind kind = options.count_include_pad ? PoolKind::mean_with_padding : PoolKind::mean;
  return pool_evenly("avg_pool2d", x, kind, kernel_size, options);
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size) {
  check_images("adaptive_avg_pool2d", x);
  const auto axis = [](std::int64_t in, std::int64_t out) {
    RONDO_CHECK(out > 0 && out <= kLargestSide,
                "adaptive_avg_pool2d: the output's sides go from 1 to {}, but one is {}",
                kLargestSide, out);
    return PoolAxis{static_cast<int>(in), static_cast<int>(out)};
  };
  return pool(x, PoolKind::mean, axis(x.size(1), output_size.height),
              axis(x.size(2), output_size.width));
}

}  // namespace rondo
