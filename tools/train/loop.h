#pragma once

#include "rondo/optim/engine.h"
#include "rondo/tools/train/checkpoint.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/step_sampler.h"

namespace rondo {

class Preferences;

/// Data that was checked before the run can no longer be read.
class UnreadableBatch : public InputError {
 public:
  using InputError::InputError;
};

/// What the loop needs of a model and its data.
struct Trainee {
  Pipeline& pipeline;
  std::vector<NamedParameter> parameters;
  DType dtype;
  Stop& stop;
  /// Queues the next batch's forward_backward, and notes its size. If it throws UnreadableBatch,
  /// the loop finishes the step before, and then passes that on.
  std::function<Future<double>(StepReport&)> queue_batch;
  /// Before any is queued: passes over that many batches.
  std::function<void(std::int64_t)> skip_batches;
  std::vector<NamedBuffer> buffers = {};
  /// A batch's loss is the sum of its hosts'.
  Cluster& cluster = Cluster::alone();
  /// Adds to a report what is known only once its batch has run.
  std::function<void(StepReport&)> complete = {};
};

/// `preferences` is null but for --loss dpo.
Trainee trainee_of(Job& job, BatchOrder order, Preferences* preferences = nullptr);
AnyOptimizer make_optimizer(const Trainee& trainee, const TrainOptions& options);

struct Steps {
  LrSchedule schedule;
  /// The one that TrainOptions::timings logs. It runs with no other queued beside it.
  std::int64_t timed_step = 0;
  /// Called once a step's update has ended. Its rate covers the time since the last one ended.
  std::function<void(const StepReport&)> record;
  /// Called with the last step queued, before the next is. If it says no, that waits until this
  /// one has ended.
  std::function<bool(std::int64_t step)> may_queue_next = {};
  /// Called last for each step. `is_alone` says that no other is queued.
  std::function<void(bool is_alone)> on_end = {};
  StepSampler::Sink on_sample = {};
};

/// The loop of `train` and `bench`. Each step is queued before the one before it is waited for, so
/// that the devices never wait for the data or the log. Returns false if the run has diverged:
/// several steps in a row failed, or most of them did. A stop lets the queued step end first.
/// It takes the steps after `progress`, and keeps that up to date.
bool run_steps(const Trainee& trainee, Optimizer& optimizer, const TrainOptions& options,
               const Steps& steps, const Log& log, Progress& progress);

}  // namespace rondo
