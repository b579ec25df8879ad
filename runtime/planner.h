#pragma once

#include <functional>
#include <span>
#include <vector>

#include "rondo/runtime/layer_list.h"
#include "rondo/runtime/plan.h"

namespace rondo {

/// A plan, and what a call takes with it.
struct Footprint {
  Plan plan;
  /// Pinned memory for activations and whatever else is in transit.
  std::size_t host_bytes = 0;
};

/// Plans one kind of call. It measures the layers for the largest micro-batch so far, and again
/// only when a larger one comes or the layers change.
class Planner {
 public:
  using Strategy = std::function<Plan(const PlanRequest&)>;

  Footprint plan(const LayerList& layers, std::span<const Value> inputs,
                 std::span<const Value> labels, PlanRequest machine, const Strategy& strategy);

 private:
  struct Measured {
    std::shared_ptr<const Loss> loss;
    std::vector<Parameter> frozen;
    Value largest;  // a list of an input and its labels
    std::vector<LayerCost> costs;
  };

  Measured measured_;
};

}  // namespace rondo
