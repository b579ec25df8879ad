#include "rondo/optim/schedule.h"

#include <cmath>
#include <numbers>

#include "rondo/core/check.h"

namespace rondo {
namespace {

double ratio(std::int64_t a, std::int64_t b) {
  return static_cast<double>(a) / static_cast<double>(b);
}

}  // namespace

double LrSchedule::at(std::int64_t step) const {
  RONDO_CHECK(step >= 0, "LrSchedule: steps count from 0, so there is no step {}", step);
  RONDO_CHECK(warmup_steps >= 0, "LrSchedule: warmup_steps must be 0 or more, not {}",
              warmup_steps);
  RONDO_CHECK(decay == Decay::constant || total_steps > 0,
              "LrSchedule: a rate that decays needs total_steps of 1 or more, not {}", total_steps);
  if (step < warmup_steps) return lr * ratio(step, warmup_steps);
  if (decay == Decay::constant) return lr;
  if (step >= total_steps) return 0;
  const std::int64_t decay_steps = total_steps - warmup_steps;
  if (decay == Decay::linear) return lr * ratio(total_steps - step, decay_steps);
  return lr * (0.5 * (1 + std::cos(std::numbers::pi * ratio(step - warmup_steps, decay_steps))));
}

}  // namespace rondo
