#include "rondo/runtime/planner.h"

#include <algorithm>

#include "rondo/core/arena.h"
#include "rondo/core/check.h"
#include "rondo/runtime/call.h"
#include "rondo/runtime/profile.h"

namespace rondo {
namespace {

// Each is a list of an input and its labels.
std::vector<Value> pair_up(std::span<const Value> inputs, std::span<const Value> labels) {
  std::vector<Value> pairs;
  for (std::size_t i = 0; i < inputs.size(); ++i)
    pairs.emplace_back(Value::List{inputs[i], labels.empty() ? Value() : labels[i]});
  return pairs;
}

std::vector<LayerCost> profile_pair(const LayerList& layers, const Value& pair) {
  return profile(layers, pair.list()[0], pair.list()[1]);
}

Value largest_of(const std::vector<Value>& pairs) {
  std::optional<Value> largest = pairs.front();
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    largest = envelope(*largest, pairs[i]);
    RONDO_CHECK(largest, "micro-batch {} differs from the first in its structure or dtypes", i);
  }
  return *largest;
}

std::vector<LayerCost> profile_each(const LayerList& layers, const std::vector<Value>& pairs) {
  std::vector<LayerCost> costs(layers.size());
  for (auto pair = pairs.begin(); pair != pairs.end(); ++pair) {
    const auto is_alike = [&](const Value& other) { return same_sizes(*pair, other); };
    if (std::any_of(pairs.begin(), pair, is_alike)) continue;
    const std::vector<LayerCost> own = profile_pair(layers, *pair);
    for (std::size_t layer = 0; layer < costs.size(); ++layer) costs[layer].cover(own[layer]);
  }
  return costs;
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
  machine.host_layers = layers.host_layers;
  machine.first_trained = layers.first_trained;
  machine.micro_batches = static_cast<int>(inputs.size());
  const auto plan_with = [&](const std::vector<LayerCost>& costs) {
    machine.layers = costs;
    Footprint footprint{strategy(machine)};
    footprint.host_bytes = host_bytes(layers, machine, footprint.plan);
    return footprint;
  };

  Measured next{.loss = layers.layers.back().loss};
  for (const ListedLayer& layer : layers.layers) {
    for (const BlockUse& use : layer.blocks)
      next.frozen.insert(next.frozen.end(), use.frozen.begin(), use.frozen.end());
  }
  const std::vector<Value> pairs = pair_up(inputs, labels);
  const Value own = largest_of(pairs);
  const bool same_layers = next.loss == measured_.loss && next.frozen == measured_.frozen;
  const std::optional<Value> widened =
      same_layers ? envelope(measured_.largest, own) : std::nullopt;
  next.largest = widened.value_or(own);
  next.costs = widened && same_sizes(next.largest, measured_.largest)
                   ? measured_.costs
                   : profile_pair(layers, next.largest);
  try {
    Footprint footprint = plan_with(next.costs);
    measured_ = std::move(next);
    return footprint;
  } catch (const LayerTooLarge&) {
    // Many short rows and a few long ones can each fit, where many long ones would not.
    return plan_with(profile_each(layers, pairs));
  }
}

}  // namespace rondo
