#pragma once

#include "rondo/core/parameter_block.h"
#include "rondo/optim/optimizer.h"

namespace rondo {

/// One step of an optimizer, with the settings that it had when the step was asked for. It keeps
/// the optimizer's state alive. One thread applies an optimizer's updates, in order; an update that
/// is never applied does not count as a step.
class Update {
 public:
  virtual ~Update() = default;

  /// Updates those of the optimizer's parameters that lie in `block`, from the block's gradient
  /// times `gradient_scale`. Leaves the gradient as it is.
  virtual void apply(ParameterBlock& block, float gradient_scale) = 0;
};

std::shared_ptr<Update> next_update(Optimizer& optimizer);

}  // namespace rondo
