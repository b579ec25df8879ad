#include "rondo/kernels/attention.h"

#include <cmath>

#include "rondo/kernels/operands.h"

namespace rondo {

Tensor attention(const Tensor& qkv, const Tensor& offsets, std::int64_t max_length, Heads heads) {
  check_floats("attention", qkv);
  check_heads("attention", qkv, heads);
  check_indices("attention", "offsets", offsets);
  RONDO_CHECK(offsets.rank() == 1 && offsets.numel() > 0,
              "attention: offsets has the shape {}, expected [sequences + 1]",
              to_string(offsets.shape()));
  const std::int64_t tokens = qkv.size(0);
  const std::int64_t sequences = offsets.numel() - 1;
  max_length = std::min(max_length, tokens);
  RONDO_CHECK(max_length * sequences >= tokens,
              "attention: {} sequences of at most {} cannot hold {} tokens", sequences, max_length,
              tokens);

  Tensor out = empty({tokens, std::int64_t{heads.query} * heads.size}, qkv.dtype());
  const Tensor log_sum_exp = empty({heads.query, tokens}, DType::fp32);
  const Attention op{qkv.dtype(),     tokens,
                     sequences,       max_length,
                     heads,           static_cast<float>(1 / std::sqrt(heads.size)),
                     address_of(qkv), address_of<std::int32_t>(offsets),
                     address_of(out), address_of<float>(log_sum_exp)};
  launch(AttentionForward{op});
  // The tensors are captured to keep alive the memory that `op` points to.
  record({&qkv}, {&out}, [op, qkv, offsets, out, log_sum_exp](Gradients& gradients) {
    Tensor dqkv = empty(qkv.shape(), qkv.dtype());
    const Tensor delta = empty(log_sum_exp.shape(), DType::fp32);
    launch(AttentionBackward{op, address_of(gradients.of_output()), address_of(dqkv),
                             address_of<float>(delta)});
    gradients.add(0, std::move(dqkv));
  });
  return out;
}

}  // namespace rondo
