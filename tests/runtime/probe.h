#pragma once

#include <functional>

#include "rondo/core/context.h"
#include "rondo/core/module.h"
#include "rondo/runtime/plan.h"

namespace rondo::test {

/// Passes its input on, and calls a function wherever there is data.
class Probe final : public Layer {
 public:
  explicit Probe(std::function<void()> action, bool on_host = false)
      : action_(std::move(action)), on_host_(on_host) {}

  bool runs_on_host() const override { return on_host_; }
  Value forward(const Value& input) const override {
    if (Context::current().stream().kind() != DeviceKind::shape_only) action_();
    return input;
  }

 private:
  std::function<void()> action_;
  bool on_host_;
};

/// One layer a stage.
inline Plan finest_plan(const PlanRequest& request) {
  const int last = static_cast<int>(request.layers.size()) - 1;
  Plan plan;
  for (int i = request.host_layers; i < last; ++i)
    plan.push_back(make_stage(request, StageKind::forward, i, i + 1));
  plan.push_back(make_stage(request, StageKind::fused, last, last + 1));
  for (int i = last - 1; i >= request.host_layers; --i)
    plan.push_back(make_stage(request, StageKind::backward, i, i + 1));
  return with_host_stages(request, plan);
}

}  // namespace rondo::test
