#pragma once

#include "rondo/core/packed_weights.h"
#include "rondo/kernels/delta_heads.h"
#include "rondo/kernels/ops.h"

// The ops that only the model families use, on the terms of ops.h.

namespace rondo {

/// `linear`, on weights that may be packed.
Tensor project(const Tensor& x, const Weights& weights, const Tensor& bias = {});

/// Adds `low` [rows, rank] times `up` [width, rank] transposed to that many columns of y, from
/// `first_column` on, in y's own memory. So y must be a `project`'s result that nothing else uses,
/// and `low` must have been made before it. A recomputation can then still skip both products.
Tensor add_low_rank(const Tensor& y, std::int64_t first_column, const Tensor& low,
                    const Tensor& up);

struct AttentionOptions {
  /// A query sees so many keys, its own included. 0 for all that come before it.
  std::int64_t window = 0;
  /// For each query head, a score that joins the softmax and has no value.
  Tensor sinks = {};
};

/// `attention`, with options.
Tensor attend(const Tensor& qkv, const Tensor& offsets, std::int64_t max_length, Heads heads,
              const AttentionOptions& options);

// A cache is [rows, 2 * heads.key_value * heads.size], and holds each sequence's keys and values in
// a run of rows. `slots` gives each token's row. No gradient flows through one.

/// cache[slots[i]] = rows[i].
void store_rows(const Tensor& cache, const Tensor& slots, const Tensor& rows);
void store_keys(const Tensor& cache, const Tensor& qkv, const Tensor& slots, Heads heads);
/// A token at position p attends to its own row of the cache, and the p before that.
Tensor attend_to_cache(const Tensor& qkv, const Tensor& cache, const Tensor& slots,
                       const Tensor& positions, Heads heads, const AttentionOptions& options);

/// A causal convolution of each column of x [tokens, width], within each sequence. The last row of
/// `weight` [taps, width] is for the token itself.
Tensor short_conv(const Tensor& x, const Tensor& weight, const Tensor& positions);

/// For generation; see DeltaRuleForward.
struct CarriedState {
  Tensor states = {};
  Tensor places = {};
  bool continues = false;
};

/// The gated delta rule, on the sequences of `attention`. Each value head has a state S, which
/// starts as 0. With the token's query q and key k at length 1, and its fp32 gates [tokens, heads]:
///
///     S <- exp(log_decay) S       S <- S + beta k' (v - k S)       out = q S / sqrt(key_size)
Tensor delta_rule(const Tensor& qkv, const Tensor& log_decays, const Tensor& betas,
                  const Tensor& offsets, DeltaHeads heads, const CarriedState& carried = {});

/// `linear_cross_entropy` for each of the rows, in fp32. Backward makes the logits again.
Tensor linear_row_losses(const Tensor& x, const Tensor& weight, const Tensor& rows,
                         const Tensor& targets);

/// int32 [tokens, count]: the experts with each token's largest `scores` [tokens, experts], from
/// the largest down. Of those that tie, the first comes first. NaN counts as the lowest.
Tensor choose_experts(const Tensor& scores, std::int64_t count);

/// Each token has a copy for each expert that it chose. The copies are ordered by expert, and then
/// by token. All of this stays on the device, so the host never waits for it.
struct Routing {
  /// int32 [experts + 1]: where each expert's copies start.
  Tensor offsets;
  /// int32 [copies]: the token and the expert of each.
  Tensor tokens, experts;
  /// int32 [tokens, count]: each choice's copy.
  Tensor copies;
  /// uint8 [tokens, experts]: 1 where the token chose the expert.
  Tensor mask;
};

Routing route(const Tensor& chosen, std::int64_t experts);
/// From [tokens, width] to [copies, width].
Tensor spread_to_experts(const Tensor& x, const Routing& routing);
/// `residual` plus the sum of each token's copies.
Tensor collect_from_experts(const Tensor& copies, const Routing& routing, const Tensor& residual);

struct ExpertLinearOptions {
  /// The parameter is [experts, in, out], not [experts, out, in].
  bool inputs_first = false;
  /// [experts, out]
  Tensor bias = {};
  /// What to add the result to, in its own memory, on the terms of `add_low_rank`.
  Tensor onto = {};
};

/// Each copy in x [copies, in] times its own expert's matrix. The first two dimensions of `weights`
/// may be joined.
Tensor expert_linear(const Tensor& x, const Routing& routing, const Weights& weights,
                     const ExpertLinearOptions& options = {});

enum class Gate : std::uint8_t {
  /// As `swiglu`.
  plain,
  /// GPT-OSS's. Gates g and inputs u alternate, and give g sigmoid(1.702 g) (u + 1), with g at most
  /// 7, and u within 7 of 0.
  clamped,
};

/// The gate on each copy in [copies, 2 * width], times its token's weight for its expert, from the
/// fp32 `weights` [tokens, experts]. Applying those here spares the next product's recomputation.
Tensor expert_gate(const Tensor& gate_up, const Routing& routing, const Tensor& weights, Gate gate);

}  // namespace rondo
