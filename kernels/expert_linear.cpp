#include "rondo/kernels/expert_linear.h"

#include <algorithm>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/operands.h"

namespace rondo {
namespace {

// Packed experts are expanded this many weights at a time: enough to fill a GPU with products, and
// a small part of a large layer.
constexpr std::int64_t kMostExpandedWeights = std::int64_t{1} << 26;

Groups groups_of(const Routing& routing, std::int64_t first, std::int64_t count) {
  const std::int64_t copies = routing.tokens.numel();
  return {address_of<std::int32_t>(routing.offsets) + first, count,
          std::min(copies, count * routing.copies.size(0)),
          static_cast<double>(copies * count) / static_cast<double>(routing.mask.size(1))};
}

// c = a times each expert's matrix.
void multiply(const Tensor& a, const Routing& routing, const Weights& weights, bool transposed,
              const Tensor& c, const Tensor& bias, bool accumulate) {
  const std::int64_t experts = routing.mask.size(1);
  const std::int64_t rows_each = weights.shape()[0] / experts;
  const std::int64_t n = c.size(1);
  const std::int64_t k = a.size(1);
  const std::int64_t step =
      weights.plain().defined()
          ? experts
          : std::clamp<std::int64_t>(kMostExpandedWeights / (n * k), 1, experts);
  for (std::int64_t first = 0; first < experts; first += step) {
    const Groups groups = groups_of(routing, first, std::min(step, experts - first));
    const Tensor b =
        weights.as_factor(first * rows_each, groups.count * rows_each, {groups.offsets, n * k});
    launch(GroupedMatmul{
        a.dtype(), groups, n, k, address_of(a), address_of(b), transposed, address_of(c),
        bias.defined() ? element_at(address_of(bias), a.dtype(), first * n) : nullptr, accumulate,
        b.dtype(), Context::current().options().is_decoding});
  }
}

}  // namespace

Tensor expert_linear(const Tensor& x, const Routing& routing, const Weights& weights,
                     const ExpertLinearOptions& options) {
  constexpr std::string_view kName = "expert_linear";
  const Tensor& plain = weights.plain();
  const Tensor& bias = options.bias;
  check_floats(kName, x, {&plain, &bias, &options.onto});
  const bool inputs_first = options.inputs_first != weights.is_transposed();
  const std::int64_t experts = routing.mask.size(1);
  const std::int64_t copies = routing.tokens.numel();
  const std::int64_t in = x.size(-1);
  const std::int64_t out = in == 0 ? 0 : numel(weights.shape()) / experts / in;
  check_shape(kName, "x", x, {copies, in});
  RONDO_CHECK(out > 0 && numel(weights.shape()) == experts * in * out &&
                  weights.shape().back() == (inputs_first ? out : in) &&
                  weights.dtype() == x.dtype(),
              "{}: the {} weights {} do not suit {} experts and the {} input {}", kName,
              to_string(weights.dtype()), to_string(weights.shape()), experts, to_string(x.dtype()),
              to_string(x.shape()));
  if (bias.defined()) check_shape(kName, "bias", bias, {experts, out});
  const bool adds = options.onto.defined();
  if (adds) check_shape(kName, "onto", options.onto, {copies, out});

  Tensor y = adds ? detached(options.onto) : empty({copies, out}, x.dtype());
  const auto backward = [=, x = requires_grad(plain) ? x : Tensor()](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    const Groups all = groups_of(routing, 0, experts);
    if (gradients.wants(0)) {
      Tensor dx = empty({copies, in}, dy.dtype());
      multiply(dy, routing, weights, inputs_first, dx, {}, false);
      gradients.add(0, std::move(dx));
    }
    if (const Tensor sum = gradients.sink(1, weights.plain()); sum.defined()) {
      const Tensor& a = inputs_first ? x : dy;
      const Tensor& b = inputs_first ? dy : x;
      launch(GroupedGradient{dy.dtype(), all, a.size(1), b.size(1), address_of(a), address_of(b),
                             address_of<float>(sum)});
    }
    if (const Tensor sum = gradients.sink(2, bias); sum.defined())
      launch(GroupedRowSums{dy.dtype(), all, out, address_of(dy), address_of<float>(sum)});
    gradients.add(3, dy);
  };
  record({&x, &plain, &bias, &options.onto}, {&y}, backward,
         adds ? Saves::nothing : Saves::tensors);
  multiply(x, routing, weights, !inputs_first, y, bias, adds);
  return y;
}

}  // namespace rondo
