#include "rondo/kernels/expert_gate.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/operands.h"

namespace rondo {

Tensor expert_gate(const Tensor& gate_up, const Routing& routing, const Tensor& weights,
                   Gate gate) {
  constexpr std::string_view kName = "expert_gate";
  check_floats(kName, gate_up);
  check_floats(kName, weights);
  check_shape(kName, "gate_up", gate_up, {routing.tokens.numel(), gate_up.size(-1) / 2 * 2});
  check_shape(kName, "weights", weights, routing.mask.shape());
  RONDO_CHECK(weights.dtype() == DType::fp32, "{}: the weights must be fp32", kName);
  const ExpertGate op{gate_up.dtype(),
                      gate == Gate::clamped,
                      gate_up.size(0),
                      gate_up.size(1) / 2,
                      weights.size(1),
                      address_of(gate_up),
                      address_of<std::int32_t>(routing.tokens),
                      address_of<std::int32_t>(routing.experts),
                      address_of<float>(weights)};

  Tensor y = empty({op.copies, op.width}, op.dtype);
  record({&gate_up, &weights}, {&y}, [op, gate_up, routing, weights](Gradients& gradients) {
    Tensor dgate_up = empty(gate_up.shape(), op.dtype);
    Tensor dweights = zeros(weights.shape(), DType::fp32);
    launch(ExpertGateBackward{op, address_of(gradients.of_output()), address_of(dgate_up),
                              address_of<float>(dweights)});
    gradients.add(0, std::move(dgate_up));
    gradients.add(1, std::move(dweights));
  });
  launch(ExpertGateForward{op, address_of(y)});
  return y;
}

}  // namespace rondo
