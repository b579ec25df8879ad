#include "rondo/optim/loss_scaler.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <mutex>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/signals.h"
#include "rondo/optim/loss_scale.h"

namespace rondo {
namespace {

// Gradients are divided by the scale, so it stays among fp32's normal numbers.
bool is_usable(double scale) {
  return scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max();
}

void check(const LossScalerOptions& options) {
  RONDO_CHECK(is_usable(options.init_scale),
              "LossScaler: init_scale must be above 0 and finite in fp32, not {}",
              options.init_scale);
  RONDO_CHECK(options.growth_factor > 1 && std::isfinite(options.growth_factor),
              "LossScaler: growth_factor must be above 1 and finite, not {}",
              options.growth_factor);
  RONDO_CHECK(options.backoff_factor > 0 && options.backoff_factor < 1,
              "LossScaler: backoff_factor must be above 0 and below 1, not {}",
              options.backoff_factor);
  RONDO_CHECK(options.growth_interval >= 1,
              "LossScaler: growth_interval must be at least 1, not {}", options.growth_interval);
}

struct Step {
  std::promise<float> scale_after;
  bool is_judged = false;
  float used = 0;
  std::optional<bool> overflowed;
};

}  // namespace

struct LossScaleState {
  void count(const Step& step) {
    if (!step.overflowed.has_value()) return;
    if (*step.overflowed) {
      good_steps = 0;
      const double lowered = step.used * options.backoff_factor;
      if (is_usable(lowered)) scale = std::min(scale, static_cast<float>(lowered));
    } else if (++good_steps == options.growth_interval) {
      good_steps = 0;
      const double raised = scale * options.growth_factor;
      if (is_usable(raised)) scale = static_cast<float>(raised);
    }
  }

  LossScalerOptions options;
  std::mutex mutex;
  float scale = 1;
  int good_steps = 0;
  std::deque<std::shared_ptr<Step>> uncounted;
  std::shared_future<float> after_last_step;
  std::shared_future<float> next;
};

namespace {

class Judge {
 public:
  Judge(std::shared_ptr<LossScaleState> state, std::shared_ptr<Step> step)
      : state_(std::move(state)), step_(std::move(step)) {}
  Judge(const Judge&) = delete;
  Judge& operator=(const Judge&) = delete;
  ~Judge() { give(0, std::nullopt); }  // or later steps would wait for ever

  void give(float used, std::optional<bool> overflowed) const {
    const std::lock_guard lock(state_->mutex);
    if (std::exchange(step_->is_judged, true)) return;
    step_->used = used;
    step_->overflowed = overflowed;
    for (auto& steps = state_->uncounted; !steps.empty() && steps.front()->is_judged;
         steps.pop_front()) {
      state_->count(*steps.front());
      steps.front()->scale_after.set_value(state_->scale);
    }
  }

 private:
  std::shared_ptr<LossScaleState> state_;
  std::shared_ptr<Step> step_;
};

}  // namespace

const std::shared_ptr<LossScaleState>& state_of(const LossScaler& scaler) {
  RONDO_CHECK(scaler.state_, "this LossScaler has been moved from. Copy it instead.");
  return scaler.state_;
}

LossScaler::LossScaler(const LossScalerOptions& options)
    : state_(std::make_shared<LossScaleState>()) {
  state_->options = options;
  if (options.enabled) {
    check(options);
    state_->scale = static_cast<float>(options.init_scale);
  }
  state_->next = state_->after_last_step = ready_future(state_->scale);
}

double LossScaler::scale() const {
  LossScaleState& state = *state_of(*this);
  const std::lock_guard lock(state.mutex);
  return state.scale;
}

std::shared_future<float> next_scale(const LossScaler& scaler) {
  LossScaleState& state = *state_of(scaler);
  const std::lock_guard lock(state.mutex);
  return state.next;
}

StepVerdict announce_step(const LossScaler& scaler, bool lags) {
  const std::shared_ptr<LossScaleState>& state = state_of(scaler);
  if (!state->options.enabled) return [](float /*used*/, std::optional<bool> /*overflowed*/) {};
  const auto step = std::make_shared<Step>();
  StepVerdict verdict = [judge = std::make_shared<Judge>(state, step)](
                            float used, std::optional<bool> overflowed) {
    judge->give(used, overflowed);
  };
  const std::lock_guard lock(state->mutex);
  state->uncounted.push_back(step);
  const auto before = std::exchange(state->after_last_step, step->scale_after.get_future().share());
  state->next = lags ? before : state->after_last_step;
  return verdict;
}

ScalerPosition position_of(const LossScaler& scaler) {
  LossScaleState& state = *state_of(scaler);
  const std::lock_guard lock(state.mutex);
  return {state.scale, state.good_steps};
}

void move_to(const LossScaler& scaler, ScalerPosition position, float next) {
  LossScaleState& state = *state_of(scaler);
  const std::lock_guard lock(state.mutex);
  state.scale = position.scale;
  state.good_steps = position.good_steps;
  state.after_last_step = ready_future(position.scale);
  state.next = ready_future(next);
}

}  // namespace rondo
