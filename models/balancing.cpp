#include "rondo/models/balancing.h"

#include "rondo/kernels/ops.h"
#include "rondo/models/blocks.h"

namespace rondo {
namespace {

MicroBatches with_entry(const MicroBatches& inputs, const char* key, const Tensor& tensor) {
  MicroBatches result;
  for (const Value& input : inputs) result.push_back(input.with(key, tensor));
  return result;
}

}  // namespace

Value add_balancing_terms(const Value& input, const Tensor& scores, const Tensor& mask) {
  if (const Value* counts = find_entry(input, kExpertCounts)) {
    const Tensor own = stack({sum(to_dtype(mask, DType::fp32), 0), sum(softmax(scores, -1), 0)});
    return input.with(kExpertCounts, add(counts->tensor(), own));
  }
  const Value* costs = find_entry(input, kExpertCosts);
  if (costs == nullptr) return input;
  const Tensor own = sum(mul(softmax(scores, -1), detach(costs->tensor())));
  const Value* earlier = find_entry(input, kBalancingLoss);
  return input.with(kBalancingLoss, earlier != nullptr ? add(earlier->tensor(), own) : own);
}

MicroBatches ask_for_counts(const MicroBatches& inputs, const DecoderConfig& config) {
  return with_entry(inputs, kExpertCounts, Tensor::zeros({2, config.experts.count}, DType::fp32));
}

std::vector<double> total_counts(const MicroBatches& inputs, const MicroBatches& counts,
                                 const DecoderConfig& config) {
  std::vector<double> totals(2 * config.experts.count + 1);
  for (const Value& own : counts) {
    for (std::size_t i = 0; i + 1 < totals.size(); ++i)
      totals[i] += own.tensor().elements<float>()[i];
  }
  for (const Value& input : inputs)
    totals.back() += static_cast<double>(input["ids"].tensor().numel());
  return totals;
}

Balanced balance(const MicroBatches& inputs, std::span<const double> totals,
                 const DecoderConfig& config) {
  const std::int64_t experts = config.experts.count;
  // What each unit of probability for an expert costs.
  std::vector<float> costs(experts);
  double loss = 0;
  for (std::int64_t expert = 0; expert < experts && !totals.empty(); ++expert) {
    const double places = totals.back() * static_cast<double>(config.blocks_with_experts());
    const double cost = static_cast<double>(experts) * totals[expert] / (places * places);
    costs[expert] = static_cast<float>(config.tuning.balancing_coefficient * cost);
    loss += cost * totals[experts + expert];
  }
  return {with_entry(inputs, kExpertCosts, Tensor::from(costs)), loss};
}

}  // namespace rondo
