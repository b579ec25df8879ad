#include "rondo/kernels/qk_norm_rope.h"

#include <algorithm>

#include "rondo/kernels/operands.h"
#include "rondo/kernels/partial_sums.h"

namespace rondo {

Tensor qk_norm_rope(const Tensor& qkv, const Tensor& positions, Heads heads,
                    const RopeOptions& options) {
  constexpr std::string_view kName = "qk_norm_rope";
  const Tensor& query_norm = options.query_norm;
  const Tensor& key_norm = options.key_norm;
  const bool has_norms = query_norm.defined() || key_norm.defined();
  check_floats(kName, qkv, {&query_norm, &key_norm});
  check_heads(kName, qkv, heads);
  check_indices(kName, "positions", positions);
  check_shape(kName, "positions", positions, {qkv.size(0)});
  RONDO_CHECK(2 * std::ssize(options.inverse_frequencies) == heads.size,
              "{}: {} frequencies are not one for each pair in a head of {}", kName,
              options.inverse_frequencies.size(), heads.size);
  if (has_norms) {
    check_shape(kName, "query_norm", query_norm, {heads.size});
    check_shape(kName, "key_norm", key_norm, {heads.size});
  }

  QkNormRope op{qkv.dtype(),
                qkv.size(0),
                heads,
                address_of<std::int32_t>(positions),
                address_of(query_norm),
                address_of(key_norm),
                options.eps,
                options.scale,
                {}};
  std::copy(options.inverse_frequencies.begin(), options.inverse_frequencies.end(),
            op.inverse_frequencies);

  Tensor out = empty(qkv.shape(), qkv.dtype());
  // `positions` is captured to keep alive the memory that `op` points to.
  const auto backward = [op, has_norms, query_norm, key_norm, positions,
                         saved = has_norms ? qkv : Tensor()](Gradients& gradients) {
    Tensor dqkv = empty(gradients.of_output().shape(), op.dtype);
    const Tensor dquery_norm = gradients.sink(1, query_norm);
    const Tensor dkey_norm = gradients.sink(2, key_norm);
    const Tensor partials =
        has_norms ? empty({partial_sums(op.tokens), 2, op.heads.size}, DType::fp32) : Tensor();
    launch(QkNormRopeBackward{op, address_of(saved), address_of(gradients.of_output()),
                              address_of(dqkv), address_of<float>(dquery_norm),
                              address_of<float>(dkey_norm), address_of<float>(partials)});
    gradients.add(0, std::move(dqkv));
  };
  record({&qkv, &query_norm, &key_norm}, {&out}, backward);
  launch(QkNormRopeForward{op, address_of(qkv), address_of(out)});
  return out;
}

}  // namespace rondo
