#pragma once

#include <functional>
#include <future>
#include <optional>

#include "rondo/optim/loss_scaler.h"

// A LossScaler as the runtime uses it. The pipeline's thread asks for scales and announces steps;
// the update thread judges them later. Verdicts count in the order of the announcements, so the
// scales never depend on timing.

namespace rondo {

/// The scale for gradients that are asked for now. It may not be known yet.
std::shared_future<float> next_scale(const LossScaler& scaler);

/// Takes the scale that a step's gradient was made with, and whether it overflowed; nothing if the
/// step failed, which changes nothing. Call it once. Dropping it uncalled counts as a failure.
using StepVerdict = std::function<void(float used, std::optional<bool> overflowed)>;

/// From now on `next_scale` gives the scale after this step's verdict or, with `lags`, after the
/// verdict before it. A gradient made with a scale that has since been lowered does not lower it
/// again.
StepVerdict announce_step(const LossScaler& scaler, bool lags);

/// After the steps that have been judged so far.
struct ScalerPosition {
  float scale = 1;
  int good_steps = 0;
};
ScalerPosition position_of(const LossScaler& scaler);
/// With no step awaiting its verdict. `next` is what `next_scale` gave at that position.
void move_to(const LossScaler& scaler, ScalerPosition position, float next);

}  // namespace rondo
