#include "rondo/kernels/cross_entropy.h"

#include <algorithm>

#include "rondo/core/elementwise.h"
#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/embedding.h"
#include "rondo/kernels/matmul.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"

namespace rondo {
namespace {

struct Operands {
  Tensor x, weight, rows, targets;
  float scale;  // of the gradients
};

// What a pass over the chunks makes beside the losses. Any may be absent.
struct Wanted {
  Tensor dx;       // zeroed
  Tensor dweight;  // fp32, added to
  /// One number, or one for each row.
  Tensor upstream;
};

// About as many rows as the weight has columns: a chunk of logits is then no larger than the
// weight, and its products outweigh reading and writing the weight's gradient once more.
std::int64_t rows_per_chunk(std::int64_t count, std::int64_t width) {
  const std::int64_t most = std::clamp<std::int64_t>(round_up(width, 64), 64, 2048);
  return std::min(count, most);
}

// How many classes one product sums over for the input's gradient. Most classes are unlikely, and a
// running fp16 sum would round their terms away, so each slice's sum starts from zero.
std::int64_t classes_per_slice(DType dtype, std::int64_t classes) {
  const Context& context = Context::current();
  const bool sums_in_fp16 = context.options().fp16_accumulation && dtype == DType::fp16 &&
                            context.stream().kind() == DeviceKind::cuda;
  return sums_in_fp16 ? 2048 : classes;
}

// Returns each row's loss.
Tensor run_chunks(const Operands& operands, const Wanted& wanted) {
  const DType dtype = operands.x.dtype();
  const std::int64_t count = operands.rows.numel();
  const std::int64_t tokens = operands.x.size(0);
  const std::int64_t width = operands.x.size(1);
  const std::int64_t classes = operands.weight.size(0);
  const std::int64_t stride = round_up(classes, 8);  // keeps every row aligned to 16 bytes
  const std::int64_t chunk = rows_per_chunk(count, width);
  const std::int64_t slice = classes_per_slice(dtype, classes);

  const std::int64_t upstream_stride =
      wanted.upstream.defined() && wanted.upstream.rank() > 0 ? 1 : 0;
  Tensor losses = empty({count}, DType::fp32);
  const Tensor gathered = empty({chunk, width}, dtype);
  const Tensor logits = empty({chunk, stride}, dtype);
  const void* weight = address_of(operands.weight);
  for (std::int64_t first = 0; first < count; first += chunk) {
    const std::int64_t size = std::min(chunk, count - first);
    const std::int32_t* rows = address_of<std::int32_t>(operands.rows) + first;
    launch(
        GatherRows{dtype, address_of(operands.x), rows, address_of(gathered), size, tokens, width});
    matmul({.dtype = dtype,
            .m = size,
            .n = classes,
            .k = width,
            .a = {address_of(gathered), width},
            .b = {weight, width, true},
            .c = address_of(logits),
            .c_stride = stride,
            .c_dtype = dtype});
    launch(CrossEntropyRows{
        dtype, address_of(logits), address_of<std::int32_t>(operands.targets) + first,
        address_of<float>(losses) + first, size, classes, stride,
        wanted.dx.defined() || wanted.dweight.defined(), operands.scale,
        address_of<float>(wanted.upstream) + first * upstream_stride, upstream_stride});
    if (wanted.dweight.defined()) {
      matmul({.dtype = dtype,
              .m = classes,
              .n = width,
              .k = size,
              .a = {address_of(logits), stride, true},
              .b = {address_of(gathered), width},
              .c = address_of(wanted.dweight),
              .c_stride = width,
              .c_dtype = DType::fp32,
              .accumulate = true});
    }
    if (wanted.dx.defined()) {  // the gathered rows have served, and make room for their gradient
      for (std::int64_t from = 0; from < classes; from += slice) {
        matmul(
            {.dtype = dtype,
             .m = size,
             .n = width,
             .k = std::min(slice, classes - from),
             .a = {address_of<std::byte>(logits) + from * size_of(dtype), stride},
             .b = {address_of<std::byte>(operands.weight) + from * width * size_of(dtype), width},
             .c = address_of(gathered),
             .c_stride = width,
             .c_dtype = dtype,
             .accumulate = from > 0});
      }
      launch(ScatterRows{dtype, address_of(gathered), rows, address_of(wanted.dx), size, tokens,
                         width});
    }
  }
  return losses;
}

Tensor zero_gradient_of(const Tensor& x) {
  return requires_grad(x) ? zeros(x.shape(), x.dtype()) : Tensor();
}

void record_late(const Operands& operands, Tensor& result) {
  record({&operands.x, &operands.weight}, {&result}, [operands](Gradients& gradients) {
    const Wanted late{zero_gradient_of(operands.x), gradients.sink(1, operands.weight),
                      gradients.of_output()};
    run_chunks(operands, late);
    gradients.add(0, late.dx);
  });
}

void check_operands(const Operands& operands) {
  const auto& [x, weight, rows, targets, scale] = operands;
  constexpr std::string_view kName = "linear_cross_entropy";
  check_floats(kName, x, {&weight});
  RONDO_CHECK(x.rank() == 2 && weight.rank() == 2 && weight.size(1) == x.size(1),
              "{}: expected x [tokens, width] and weight [classes, width], found {} and {}", kName,
              to_string(x.shape()), to_string(weight.shape()));
  RONDO_CHECK(weight.size(0) > 0, "{}: the weight has no classes", kName);
  check_indices(kName, "rows", rows);
  check_indices(kName, "targets", targets);
  check_shape(kName, "targets", targets, rows.shape());
}

}  // namespace

Tensor linear_row_losses(const Tensor& x, const Tensor& weight, const Tensor& rows,
                         const Tensor& targets) {
  const Operands operands{x, weight, rows, targets, 1};
  check_operands(operands);
  Tensor losses = run_chunks(operands, {});
  record_late(operands, losses);
  return losses;
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& rows,
                            const Tensor& targets, const CrossEntropyOptions& options) {
  Operands operands{x, weight, rows, targets, options.scale};
  check_operands(operands);

  // Gradients can be made now only if there is a parameter's sink to put the weight's in.
  const auto& weight_variable = TensorParts::variable(weight);
  const bool gradients_now = options.is_final && Context::current().tape() != nullptr &&
                             (!weight_variable || weight_variable->sink.defined());
  Wanted wanted;
  if (gradients_now) {
    wanted = {zero_gradient_of(x), weight_variable ? weight_variable->sink : Tensor()};
    operands.scale *= Context::current().loss_scale();  // what backward will start from
  }

  const Tensor losses = run_chunks(operands, wanted);
  Tensor loss = empty({}, DType::fp32);
  launch(
      TotalLoss{address_of<float>(losses), address_of<float>(loss), losses.numel(), options.scale});

  if (gradients_now) {
    record({&x, &weight}, {&loss}, [dx = wanted.dx](Gradients& gradients) {
      RONDO_CHECK(gradients.output_is_root(),
                  "linear_cross_entropy: its result was used further. Leave is_final off.");
      gradients.add(0, dx);
    });
  } else {
    record_late(operands, loss);
  }
  return loss;
}

}  // namespace rondo
