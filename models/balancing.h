#pragma once

#include "rondo/core/value.h"
#include "rondo/models/decoder_config.h"

// The router's balancing loss, as transformers has it: the number of experts, times the sum over
// them of the share of tokens that chose each and its mean probability. Both pool all the tokens of
// a step and all the blocks. So that the step's split does not matter, a pass of its own first
// counts the choices.

namespace rondo {

/// What a micro-batch's map may hold for that.
constexpr const char* kExpertCounts = "expert_counts";
constexpr const char* kExpertCosts = "expert_costs";
constexpr const char* kBalancingLoss = "balancing_loss";

/// For a layer of experts: `input`, with that layer's terms added to what it asks for.
Value add_balancing_terms(const Value& input, const Tensor& scores, const Tensor& mask);

/// For these, the decoder's layers return the counts in place of the hidden states.
MicroBatches ask_for_counts(const MicroBatches& inputs, const DecoderConfig& config);

struct Balanced {
  /// For these, the decoder's loss includes the balancing loss times its coefficient.
  MicroBatches inputs;
  double loss = 0;
};

/// Over the micro-batches: each expert's count, then its probability, and last the tokens. Those of
/// several hosts add up.
std::vector<double> total_counts(const MicroBatches& inputs, const MicroBatches& counts,
                                 const DecoderConfig& config);

/// With no `totals`, no expert costs anything.
Balanced balance(const MicroBatches& inputs, std::span<const double> totals,
                 const DecoderConfig& config);

}  // namespace rondo
