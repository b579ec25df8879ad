#include "rondo/kernels/normalization.h"

#include "rondo/kernels/layer_ops.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {
namespace {

struct NormOperands {
  Tensor x, weight, bias, residual;
};

void check_norm(std::string_view op, const NormOperands& in, const Shape& of_weight, double eps) {
  if (in.weight.defined()) check_shape(op, "weight", in.weight, of_weight);
  if (in.bias.defined()) check_shape(op, "bias", in.bias, of_weight);
  RONDO_CHECK(eps >= 0 && std::isfinite(eps), "{}: eps must be 0 or more, not {}", op, eps);
}

void check_channel_norm(std::string_view op, const NormOperands& in, double eps) {
  check_floats(op, in.x, {&in.weight, &in.bias, &in.residual});
  RONDO_CHECK(in.x.rank() >= 2 && in.x.size(-1) > 0,
              "{}: x has the shape {}, expected [batch, ..., channels]", op,
              to_string(in.x.shape()));
  RONDO_CHECK(!in.weight.defined() || in.weight.shape() == Shape{in.x.size(-1)},
              "{}: x has the shape {}, with its channels last, but weight has {}", op,
              to_string(in.x.shape()), to_string(in.weight.shape()));
  check_norm(op, in, {in.x.size(-1)}, eps);
  if (in.residual.defined()) check_shape(op, "residual", in.residual, in.x.shape());
}

Tensor partials_for(const ChannelNorm& norm) {
  return empty({norm.shares(), norm.share_size()}, DType::fp32);
}

// `y` is there only after a ReLU.
void channel_norm_backward(Gradients& gradients, ChannelNorm norm, const NormOperands& in,
                           const Tensor& y) {
  const Tensor& dy = gradients.of_output();
  const Tensor dx = empty(dy.shape(), dy.dtype());
  const Tensor masked =
      y.defined() && gradients.wants(3) ? empty(dy.shape(), dy.dtype()) : Tensor();
  const Tensor dweight = gradients.sink(1, in.weight);
  const Tensor dbias = gradients.sink(2, in.bias);
  if (dy.numel() > 0) {
    const Tensor partials = partials_for(norm);
    const Tensor means = empty({norm.share_size()}, DType::fp32);
    norm.partials = address_of<float>(partials);
    launch(ChannelNormBackward{norm, address_of(dy), address_of(y), address_of(dx),
                               address_of(masked), address_of<float>(dweight),
                               address_of<float>(dbias), address_of<float>(means)});
  }
  gradients.add(0, dx);
  gradients.add(3, masked.defined() ? masked : dy);
}

// Fills in the kernel's tensors, but for the running statistics.
Tensor channel_norm(const NormOperands& in, ChannelNormForward kernel) {
  ChannelNorm& norm = kernel.norm;
  Tensor y = empty(in.x.shape(), in.x.dtype());
  const Tensor statistics = empty({2, norm.samples * norm.channels}, DType::fp32);
  const Tensor partials = norm.uses_running ? Tensor() : partials_for(norm);
  norm.x = address_of(in.x);
  norm.weight = address_of(in.weight);
  norm.mean = address_of<float>(statistics);
  norm.inverse_std = address_of<float>(view(statistics, statistics.size(1), {statistics.size(1)}));
  norm.partials = address_of<float>(partials);
  kernel.bias = address_of(in.bias);
  kernel.residual = address_of(in.residual);
  kernel.y = address_of(y);
  if (y.numel() > 0) launch(kernel);
  record({&in.x, &in.weight, &in.bias, &in.residual}, {&y},
         [norm, statistics, saved = NormOperands{in.x, in.weight, in.bias},
          output = kernel.relu ? y : Tensor()](Gradients& gradients) {
           channel_norm_backward(gradients, norm, saved, output);
         });
  return y;
}

// A copy that the kernel may change.
Tensor read_statistic(const Buffer& buffer, std::string_view name, const Shape& shape,
                      DType dtype) {
  if (!buffer.defined()) return {};
  Tensor value = buffer;
  RONDO_CHECK(value.shape() == shape && value.dtype() == dtype,
              "batch_norm: the running {} is {} {}, expected {} {}", name, to_string(value.dtype()),
              to_string(value.shape()), to_string(dtype), to_string(shape));
  return value;
}

}  // namespace

Tensor batch_norm(const Tensor& x, const RunningStatistics& running, const Tensor& weight,
                  const Tensor& bias, const BatchNormOptions& options) {
  const NormOperands in{x, weight, bias, options.residual};
  check_channel_norm("batch_norm", in, options.eps);
  RONDO_CHECK(options.momentum >= 0 && options.momentum <= 1,
              "batch_norm: momentum must be from 0 to 1, not {}", options.momentum);
  const bool has_running = running.mean.defined();
  RONDO_CHECK(running.variance.defined() == has_running,
              "batch_norm: give both a running mean and a running variance, or neither");
  const bool uses_running =
      has_running && !options.training.value_or(Context::current().is_training());
  const std::int64_t channels = x.size(-1);
  RONDO_CHECK(uses_running || rows_of(x) != 1,
              "batch_norm: x has the shape {}, and one value for each channel has no variance. "
              "Train on larger micro-batches, or on fewer of them.",
              to_string(x.shape()));

  const bool updates = has_running && !uses_running;
  const Tensor mean = read_statistic(running.mean, "mean", {channels}, DType::fp32);
  const Tensor variance = read_statistic(running.variance, "variance", {channels}, DType::fp32);
  const Tensor batches =
      updates ? read_statistic(running.batches, "count", {}, DType::int64) : Tensor();
  Tensor y = channel_norm(in, {.norm = {x.dtype(), 1, rows_of(x), channels, channels, uses_running},
                               .relu = options.relu,
                               .eps = options.eps,
                               .momentum = options.momentum,
                               .running_mean = address_of<float>(mean),
                               .running_variance = address_of<float>(variance),
                               .batches = address_of<std::int64_t>(batches)});
  if (updates) {
    running.mean.set(mean);
    running.variance.set(variance);
    if (batches.defined()) running.batches.set(batches);
  }
  return y;
}

Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  const NormOperands in{x, weight, bias};
  check_channel_norm("group_norm", in, eps);
  RONDO_CHECK(groups > 0 && x.size(-1) % groups == 0,
              "group_norm: x has the shape {}, whose {} channels do not make {} groups",
              to_string(x.shape()), x.size(-1), groups);
  const std::int64_t rows = numel(Shape(x.shape().begin() + 1, x.shape().end() - 1));
  return channel_norm(in, {.norm = {x.dtype(), x.size(0), rows, x.size(-1), groups}, .eps = eps});
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                  const Tensor& bias, double eps) {
  check_floats("layer_norm", x, {&weight, &bias});
  RONDO_CHECK(
      !normalized_shape.empty() && std::ssize(normalized_shape) <= x.rank() &&
          std::equal(normalized_shape.rbegin(), normalized_shape.rend(), x.shape().rbegin()),
      "layer_norm: x has the shape {}, which does not end in {}", to_string(x.shape()),
      to_string(normalized_shape));
  check_norm("layer_norm", {x, weight, bias}, normalized_shape, eps);
  const std::int64_t width = numel(normalized_shape);
  RONDO_CHECK(width > 0, "layer_norm: {} has no elements", to_string(normalized_shape));
  const std::int64_t rows = x.numel() / width;

  Tensor y = empty(x.shape(), x.dtype());
  const Tensor statistics = empty({rows, 2}, DType::fp32);
  launch(LayerNormForward{x.dtype(), address_of(x), address_of(weight), address_of(bias),
                          address_of(y), address_of<float>(statistics), rows, width,
                          static_cast<float>(eps)});
  record({&x, &weight, &bias}, {&y}, [=](Gradients& gradients) {
    Tensor dx = empty(x.shape(), x.dtype());
    const Tensor dweight = gradients.sink(1, weight);
    const Tensor dbias = gradients.sink(2, bias);
    const Tensor partials = empty({partial_sums(rows), 2, width}, DType::fp32);
    launch(LayerNormBackward{x.dtype(), address_of(x), address_of(weight),
                             address_of<float>(statistics), address_of(gradients.of_output()),
                             address_of(dx), address_of<float>(dweight), address_of<float>(dbias),
                             address_of<float>(partials), rows, width});
    gradients.add(0, std::move(dx));
  });
  return y;
}

}  // namespace rondo
