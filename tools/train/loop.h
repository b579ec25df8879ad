#pragma once

#include "rondo/tools/train/job.h"

namespace rondo {

struct Steps {
  LrSchedule schedule;
  /// The one that TrainOptions::timings logs. It runs with no other queued beside it.
  std::int64_t timed_step = 0;
  /// Called once a step's update has ended. Its rate covers the time since the last one ended.
  std::function<void(const StepReport&)> record;
};

/// The loop of `train` and `bench`. Each step is queued before the one before it is waited for, so
/// that the devices never wait for the data or the log. Returns false if the run has diverged:
/// several steps in a row failed, or most of them did. A stop lets the queued step end first.
bool run_steps(Job& job, const TrainOptions& options, const Steps& steps, const BatchOrder& order,
               const Log& log, TrainResult& result);

}  // namespace rondo
