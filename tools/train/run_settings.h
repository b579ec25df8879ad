#pragma once

#include "rondo/core/json.h"
#include "rondo/models/adapter_config.h"
#include "rondo/tools/train/trainer.h"

namespace rondo {

LrSchedule make_schedule(const TrainOptions& options, std::int64_t steps);
/// Logs the optimizer's options, and warns of those that look like slips.
void describe_optimizer(const TrainOptions& options, const LrSchedule& schedule, const Log& log);
/// Steps between evaluations, or 0 for none but the first and the last.
std::int64_t eval_interval(const TrainOptions& options);

/// What run.json holds for any run, with every default that decides its bits filled in. The keys
/// are the flags' names, so that --config can read it. Each kind of model adds its own.
Json settings_of(const TrainOptions& options, DType dtype, const LrSchedule& schedule);
void add_reading_settings(const JobOptions& job, Json& settings);

/// `adapter` may be null.
void add_tuning_settings(const TrainOptions& options, const AdapterConfig* adapter, Json& settings);

}  // namespace rondo
