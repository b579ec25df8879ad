#include "rondo/kernels/delta_rule.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/heads.h"
#include "rondo/kernels/operands.h"

namespace rondo {
namespace {

// Each key head's gradient is the sum of its value heads' parts.
Tensor join_gradients(const Tensor& dqk, const Tensor& dv, DeltaHeads heads) {
  const std::int64_t tokens = dv.size(0);
  const Tensor grouped =
      reshape(dqk, {tokens, 2L * heads.key, heads.value / heads.key, heads.key_size});
  return cat({reshape(heads.value == heads.key ? grouped : sum(grouped, 2),
                      {tokens, 2 * heads.key_width()}),
              dv},
             1);
}

}  // namespace

Tensor delta_rule(const Tensor& qkv, const Tensor& log_decays, const Tensor& betas,
                  const Tensor& offsets, DeltaHeads heads, const CarriedState& carried) {
  constexpr std::string_view kName = "delta_rule";
  RONDO_CHECK(heads.key > 0 && heads.value > 0 && heads.value % heads.key == 0 &&
                  std::min(heads.key_size, heads.value_size) > 0 &&
                  std::max(heads.key_size, heads.value_size) <= kMaxHeadSize,
              "{}: key heads must divide the value heads, and have 1 to {} elements", kName,
              kMaxHeadSize);
  check_floats(kName, qkv);
  const std::int64_t tokens = qkv.size(0);
  check_shape(kName, "qkv", qkv, {tokens, heads.qkv_width()});
  check_floats(kName, log_decays, {&betas});
  RONDO_CHECK(betas.dtype() == DType::fp32, "{}: the decays and the betas must be fp32", kName);
  for (const Tensor* gate : {&log_decays, &betas})
    check_shape(kName, "a gate", *gate, {tokens, heads.value});
  check_indices(kName, "offsets", offsets);

  DeltaRule op{qkv.dtype(),
               tokens,
               offsets.numel() - 1,
               heads,
               address_of(qkv),
               address_of<float>(log_decays),
               address_of<float>(betas),
               address_of<std::int32_t>(offsets)};
  const bool has_backward = requires_grad(qkv) || requires_grad(log_decays) || requires_grad(betas);
  const Tensor states =
      has_backward ? empty({op.chunk_slots(), heads.state_size()}, DType::fp32) : Tensor();
  op.chunk_states = address_of<float>(states);
  const auto with_workspace = [](DeltaRule kernel, Tensor& workspace) {
    workspace = empty({kernel.teams(), kernel.team_floats()}, DType::fp32);
    kernel.workspace = address_of<float>(workspace);
    return kernel;
  };

  Tensor out = empty({tokens, heads.value_width()}, op.dtype);
  Tensor workspace;
  launch(DeltaRuleForward{with_workspace(op, workspace), address_of(out),
                          address_of<float>(carried.states),
                          address_of<std::int32_t>(carried.places), carried.continues});
  // The tensors are captured to keep alive the memory that `op` points to.
  record(
      {&qkv, &log_decays, &betas}, {&out},
      [op, with_workspace, qkv, log_decays, betas, offsets, states](Gradients& gradients) {
        const Tensor dqk = empty({op.tokens, 2, op.heads.value, op.heads.key_size}, op.dtype);
        const Tensor dv = empty({op.tokens, op.heads.value_width()}, op.dtype);
        const Tensor dlog_decays = empty(betas.shape(), DType::fp32);
        const Tensor dbetas = empty(betas.shape(), DType::fp32);
        Tensor own_workspace;
        launch(DeltaRuleBackward{with_workspace(op, own_workspace),
                                 address_of(gradients.of_output()), address_of(dqk), address_of(dv),
                                 address_of<float>(dlog_decays), address_of<float>(dbetas)});
        own_workspace = {};
        gradients.add(0, join_gradients(dqk, dv, op.heads));
        gradients.add(1, dlog_decays);
        gradients.add(2, dbetas);
      });
  return out;
}

}  // namespace rondo
