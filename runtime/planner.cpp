#include "rondo/runtime/planner.h"

#include <algorithm>

#include "rondo/core/arena.h"
#include "rondo/core/check.h"
#include "rondo/runtime/call.h"
#include "rondo/runtime/profile.h"

namespace rondo {
namespace {

Value largest_of(std::span<const Value> inputs, std::span<const Value> labels) {
  std::optional<Value> largest;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Value pair = Value::List{inputs[i], labels.empty() ? Value() : labels[i]};
    largest = envelope(largest.value_or(pair), pair);
    RONDO_CHECK(largest, "micro-batch {} differs from the first in its structure or dtypes", i);
  }
  return *largest;
}

std::size_t host_bytes(const LayerList& layers, const PlanRequest& request, const Plan& plan) {
  const std::span<const LayerCost> costs = request.layers;
  const std::vector<int> readers = count_readers(plan, layers.size());
  const bool trains = layers.first_trained < layers.size();
  std::size_t each = costs.back().output_bytes;  // for each micro-batch
  std::size_t once = 0;
  std::size_t widest = 0;
  std::size_t previous = 0;
  for (int layer = 0; layer < layers.size(); ++layer) {
    const std::size_t input = costs[layer].input_bytes;
    widest = std::max(widest, input);
    // Without backward, an activation takes the place of the one before if their sizes agree.
    if (readers[layer] > 0 && (trains || input != previous)) each += input;
    if (readers[layer] > 0) previous = input;
    for (const BlockUse& use : layers[layer].blocks) {
      if (!use.needs_gradient || layer < layers.host_layers) continue;
      once += use.writes_gradient ? kAlignment : use.block->elements() * sizeof(float);
    }
  }
  // The next call's inputs wait beside a training call. Without an update in between, two whole
  // calls overlap.
  const std::size_t staged = costs.front().input_bytes + costs.back().label_bytes;
  each = trains ? each + 2 * staged : 2 * (each + staged);
  // The host's layers need some scratch memory, and first fit leaves gaps.
  return each * request.micro_batches + once + 4 * widest;
}

}  // namespace

Footprint Planner::plan(const LayerList& layers, std::span<const Value> inputs,
                        std::span<const Value> labels, PlanRequest machine,
                        const Strategy& strategy) {
  std::vector<bool> trained;
  for (const ListedLayer& layer : layers.layers) {
    for (const BlockUse& use : layer.blocks) trained.push_back(use.needs_gradient);
  }
  const std::shared_ptr<const Loss>& loss = layers.layers.back().loss;
  const Value own = largest_of(inputs, labels);
  const std::optional<Value> widened = !costs_.empty() && loss == loss_ && trained == trained_
                                           ? envelope(largest_, own)
                                           : std::nullopt;

  // Nothing is kept unless planning succeeds, so a micro-batch that was too large leaves no mark.
  const Value largest = widened.value_or(own);
  std::vector<LayerCost> costs = widened && same_sizes(largest, largest_)
                                     ? costs_
                                     : profile(layers, largest.list()[0], largest.list()[1]);
  machine.layers = costs;
  machine.host_layers = layers.host_layers;
  machine.first_trained = layers.first_trained;
  machine.micro_batches = static_cast<int>(inputs.size());
  Footprint footprint{strategy(machine)};
  footprint.host_bytes = host_bytes(layers, machine, footprint.plan);

  loss_ = loss;
  trained_ = std::move(trained);
  largest_ = largest;
  costs_ = std::move(costs);
  return footprint;
}

}  // namespace rondo
