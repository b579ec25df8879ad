#include "rondo/kernels/routing.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/embedding.h"
#include "rondo/kernels/operands.h"

namespace rondo {
namespace {

Tensor copy_tokens(const Tensor& x, const Routing& routing) {
  Tensor copies = empty({routing.tokens.numel(), x.size(1)}, x.dtype());
  launch(GatherRows{x.dtype(), address_of(x), address_of<std::int32_t>(routing.tokens),
                    address_of(copies), copies.size(0), x.size(0), x.size(1)});
  return copies;
}

Tensor sum_copies(const Tensor& copies, const Routing& routing, const Tensor& residual) {
  Tensor sum = empty({routing.copies.size(0), copies.size(1)}, copies.dtype());
  launch(SumCopies{copies.dtype(), address_of(copies), address_of<std::int32_t>(routing.copies),
                   address_of(residual), address_of(sum), sum.size(0), routing.copies.size(1),
                   sum.size(1)});
  return sum;
}

}  // namespace

Tensor choose_experts(const Tensor& scores, std::int64_t count) {
  check_floats("choose_experts", scores);
  RONDO_CHECK(scores.rank() == 2 && scores.dtype() == DType::fp32 && count <= scores.size(1),
              "choose_experts: expected fp32 scores for at least {} experts, found {} {}", count,
              to_string(scores.dtype()), to_string(scores.shape()));
  Tensor chosen = empty({scores.size(0), count}, DType::int32);
  launch(ChooseExperts{address_of<float>(scores), address_of<std::int32_t>(chosen), scores.size(0),
                       static_cast<std::int32_t>(scores.size(1)),
                       static_cast<std::int32_t>(count)});
  return chosen;
}

Routing route(const Tensor& chosen, std::int64_t experts) {
  check_indices("route", "chosen", chosen);
  RONDO_CHECK(chosen.numel() <= INT32_MAX, "route: {} copies are too many", chosen.numel());
  const auto indices = [](Shape shape) { return empty(std::move(shape), DType::int32); };
  Routing routing{indices({experts + 1}), indices({chosen.numel()}), indices({chosen.numel()}),
                  indices(chosen.shape()), zeros({chosen.size(0), experts}, DType::uint8)};
  launch(GroupTokens{
      address_of<std::int32_t>(chosen), chosen.size(0), static_cast<std::int32_t>(experts),
      static_cast<std::int32_t>(chosen.size(1)), address_of<std::int32_t>(routing.offsets),
      address_of<std::int32_t>(routing.tokens), address_of<std::int32_t>(routing.experts),
      address_of<std::int32_t>(routing.copies), address_of<std::uint8_t>(routing.mask)});
  Context::current().mark_save_point();  // every op below reads it in backward
  return routing;
}

Tensor spread_to_experts(const Tensor& x, const Routing& routing) {
  check_floats("spread_to_experts", x);
  check_shape("spread_to_experts", "x", x, {routing.copies.size(0), x.size(-1)});
  Tensor copies = copy_tokens(x, routing);
  record(
      {&x}, {&copies},
      [routing](Gradients& gradients) {
        gradients.add(0, sum_copies(gradients.of_output(), routing, {}));
      },
      Saves::nothing);
  return copies;
}

Tensor collect_from_experts(const Tensor& copies, const Routing& routing, const Tensor& residual) {
  constexpr std::string_view kName = "collect_from_experts";
  check_floats(kName, copies, {&residual});
  check_shape(kName, "copies", copies, {routing.tokens.numel(), copies.size(-1)});
  check_shape(kName, "residual", residual, {routing.copies.size(0), copies.size(-1)});
  Tensor sum = sum_copies(copies, routing, residual);
  record(
      {&copies, &residual}, {&sum},
      [routing](Gradients& gradients) {
        if (gradients.wants(0)) gradients.add(0, copy_tokens(gradients.of_output(), routing));
        gradients.add(1, gradients.of_output());
      },
      Saves::nothing);
  return sum;
}

}  // namespace rondo
