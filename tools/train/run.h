#pragma once

#include "rondo/core/json.h"
#include "rondo/tools/train/loop.h"

// A training run from its first evaluation to its saved model, for any kind of model.

namespace rondo {

LrSchedule make_schedule(const TrainOptions& options, std::int64_t steps);
/// Logs the optimizer's options, and warns of those that look like slips.
void describe_optimizer(const TrainOptions& options, const LrSchedule& schedule, const Log& log);
/// What decides the bits of any run, with every default filled in. Each kind adds its own.
Json settings_of(const TrainOptions& options, DType dtype, const LrSchedule& schedule);

struct Run {
  Trainee trainee;
  LrSchedule schedule;
  Json settings;
  /// Empty if there is nothing to evaluate on.
  std::function<EvalResult()> evaluate = {};
  /// Writes the model to a folder that does not exist yet.
  std::function<void(const std::filesystem::path&)> save = {};
};

/// Writes nothing if the options have no `out`.
TrainResult conduct(const Run& run, const TrainOptions& options, const Log& log);

/// Throws if the loss is not finite.
EvalResult checked(const EvalResult& result, DType dtype);

}  // namespace rondo
