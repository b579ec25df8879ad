#include "rondo/kernels/attention.h"

#include <cmath>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/embedding.h"
#include "rondo/kernels/operands.h"

namespace rondo {
namespace {

// The output and the log-sum-exp, if this recomputes a pass that saved them.
const Value::List* take_saved(const Context& context) {
  PassState* pass = context.options().pass;
  if (!context.is_recomputing() || pass == nullptr) return nullptr;
  const std::size_t index = pass->attentions_so_far++;
  return index < pass->saved_attention.size() ? &pass->saved_attention[index].list() : nullptr;
}

float scale_of(Heads heads) { return static_cast<float>(1 / std::sqrt(heads.size)); }

std::int32_t checked_window(Heads heads, const AttentionOptions& options) {
  if (options.sinks.defined()) check_shape("attention", "sinks", options.sinks, {heads.query});
  return options.window > 0 ? std::min<std::int64_t>(options.window, INT32_MAX) : INT32_MAX;
}

void check_cache(const Tensor& cache, const Tensor& qkv, const Tensor& slots, Heads heads) {
  check_floats("attention", qkv, {&cache});
  check_heads("attention", qkv, heads);
  check_shape("attention", "cache", cache, {cache.size(0), 2L * heads.key_value * heads.size});
  check_indices("attention", "slots", slots);
  check_shape("attention", "slots", slots, {qkv.size(0)});
}

}  // namespace

Tensor attention(const Tensor& qkv, const Tensor& offsets, std::int64_t max_length, Heads heads) {
  return attend(qkv, offsets, max_length, heads, {});
}

Tensor attend(const Tensor& qkv, const Tensor& offsets, std::int64_t max_length, Heads heads,
              const AttentionOptions& options) {
  const Tensor& sinks = options.sinks;
  check_floats("attention", qkv, {&sinks});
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

  const Context& context = Context::current();
  const bool is_long = max_length >= kLongRow;
  const Value::List* saved = is_long ? take_saved(context) : nullptr;
  Tensor out = saved != nullptr
                   ? saved->front().tensor()
                   : empty({tokens, std::int64_t{heads.query} * heads.size}, qkv.dtype());
  const Tensor log_sum_exp =
      saved != nullptr ? saved->back().tensor() : empty({heads.query, tokens}, DType::fp32);
  const Attention op{qkv.dtype(),
                     tokens,
                     sequences,
                     max_length,
                     heads,
                     scale_of(heads),
                     address_of(qkv),
                     address_of<std::int32_t>(offsets),
                     address_of(out),
                     address_of<float>(log_sum_exp),
                     checked_window(heads, options),
                     address_of(sinks)};
  if (saved == nullptr) launch(AttentionForward{op});
  if (PassState* pass = context.options().pass; is_long && pass != nullptr && pass->saves_attention)
    pass->saved_attention.emplace_back(Value::List{out, log_sum_exp});
  // The tensors are captured to keep alive the memory that `op` points to.
  record({&qkv, &sinks}, {&out}, [op, qkv, sinks, offsets, out, log_sum_exp](Gradients& gradients) {
    Tensor dqkv = empty(qkv.shape(), qkv.dtype());
    const Tensor delta = empty(log_sum_exp.shape(), DType::fp32);
    const AttentionBackward backward{op, address_of(gradients.of_output()), address_of(dqkv),
                                     address_of<float>(delta)};
    launch(backward);
    if (const Tensor dsinks = gradients.sink(1, sinks); dsinks.defined())
      launch(SinksBackward{backward, address_of<float>(dsinks)});
    gradients.add(0, std::move(dqkv));
  });
  return out;
}

void store_rows(const Tensor& cache, const Tensor& slots, const Tensor& rows) {
  launch(ScatterRows{rows.dtype(), address_of(rows), address_of<std::int32_t>(slots),
                     address_of(cache), rows.size(0), cache.size(0), cache.size(1)});
}

void store_keys(const Tensor& cache, const Tensor& qkv, const Tensor& slots, Heads heads) {
  check_cache(cache, qkv, slots, heads);
  store_rows(cache, slots, slice(qkv, 1, std::int64_t{heads.query} * heads.size));
}

Tensor attend_to_cache(const Tensor& qkv, const Tensor& cache, const Tensor& slots,
                       const Tensor& positions, Heads heads, const AttentionOptions& options) {
  check_cache(cache, qkv, slots, heads);
  check_floats("attention", qkv, {&options.sinks});
  check_indices("attention", "positions", positions);
  check_shape("attention", "positions", positions, slots.shape());
  Tensor out = empty({qkv.size(0), std::int64_t{heads.query} * heads.size}, qkv.dtype());
  launch(CachedAttention{qkv.dtype(), qkv.size(0), heads, scale_of(heads),
                         checked_window(heads, options), address_of(options.sinks), address_of(qkv),
                         address_of(cache), address_of<std::int32_t>(slots),
                         address_of<std::int32_t>(positions), address_of(out)});
  return out;
}

}  // namespace rondo
