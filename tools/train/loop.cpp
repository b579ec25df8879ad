#include "rondo/tools/train/loop.h"

#include <chrono>
#include <cmath>

#include "rondo/core/say.h"
#include "rondo/optim/engine.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/preferences.h"

namespace rondo {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkippedInARow = 5;

Interval between(Clock::time_point begin, Clock::time_point end) {
  using Seconds = std::chrono::duration<double>;
  return {Seconds(begin.time_since_epoch()).count(), Seconds(end.time_since_epoch()).count()};
}

class Loop {
 public:
  Loop(const Trainee& trainee, Optimizer& optimizer, const TrainOptions& options,
       const Steps& steps, const Log& log, Progress& progress)
      : options_(options),
        log_(log),
        trainee_(trainee),
        steps_(steps),
        schedule_(steps.schedule),
        optimizer_(optimizer),
        progress_(progress),
        first_step_(progress.result.steps + 1),
        timed_step_(steps.timed_step),
        sampler_(trainee.pipeline, first_step_, schedule_.total_steps, steps.on_sample) {}

  bool run() {
    // Whoever resumes a run that diverged wants another try.
    if (has_diverged()) progress_.failed = progress_.failed_in_a_row = 0;
    std::optional<Queued> current;
    bool is_stopping = false;
    for (std::int64_t step = first_step_; step <= schedule_.total_steps; ++step) {
      if (is_stopping && !current) return true;
      if (!current) current = queue(step);
      const bool may_be_last = step == schedule_.total_steps || is_stopping ||
                               progress_.failed_in_a_row + 1 == kMostSkippedInARow;
      std::optional<Queued> next;
      try {
        if (!may_be_last && !is_timed(step) && !is_timed(step + 1) &&
            (!steps_.may_queue_next || steps_.may_queue_next(step))) {
          next = queue(step + 1);
        }
      } catch (const UnreadableBatch&) {
        finish(*current, /*is_alone=*/true);
        throw;
      }
      finish(*current, /*is_alone=*/!next);
      if (has_diverged()) return false;
      is_stopping = step < schedule_.total_steps && trainee_.cluster.any(trainee_.stop.is_wanted());
      current = std::move(next);
    }
    return 2 * progress_.failed < schedule_.total_steps;
  }

 private:
  struct Queued {
    StepReport report;
    Future<double> loss;
    Future<StepResult> update;
  };

  bool has_diverged() const { return progress_.failed_in_a_row >= kMostSkippedInARow; }

  Queued queue(std::int64_t step) {
    optimizer_.set_lr(schedule_.at(step - 1));
    Queued queued{{.step = step, .total_steps = schedule_.total_steps, .lr = optimizer_.lr()}};
    sampler_.before_queueing(step);
    const Clock::time_point asked = Clock::now();
    queued.loss = trainee_.queue_batch(queued.report);
    sampler_.add_batch(between(asked, Clock::now()));
    queued.update = trainee_.pipeline.step(optimizer_, {.clip_norm = options_.clip_norm});
    return queued;
  }

  void finish(Queued& queued, bool is_alone) {
    TrainResult& result = progress_.result;
    StepReport& report = queued.report;
    const double own_loss = queued.loss.get();
    report.grad_norm = queued.update.get().grad_norm;
    report.loss = trainee_.cluster.sum({own_loss}).front();
    if (trainee_.complete) trainee_.complete(report);
    report.skipped = queued.update.get().skipped;
    const Clock::time_point now = Clock::now();
    const Interval time = between(std::exchange(last_finished_, now), now);
    const std::chrono::duration<double> elapsed = now - started_;
    report.tokens_per_second = static_cast<double>(report.tokens) / (time.end - time.begin);
    report.seconds_left = elapsed.count() / static_cast<double>(report.step - first_step_ + 1) *
                          static_cast<double>(report.total_steps - report.step);

    result.steps = report.step;
    result.skipped_steps += report.skipped ? 1 : 0;
    result.tokens += report.tokens;
    result.images += report.images;
    result.loss = report.loss;
    if (trainee_.dtype == DType::fp16) report.loss_scale = queued.update.get().loss_scale;
    // While its scale can still be lowered, an overflow is how the loss scaler finds its level.
    const bool is_routine = std::isfinite(report.loss) && report.loss_scale.value_or(1) > 1;
    const bool has_failed = report.skipped && !is_routine;
    progress_.failed += has_failed ? 1 : 0;
    if (has_failed || !report.skipped)
      progress_.failed_in_a_row = has_failed ? progress_.failed_in_a_row + 1 : 0;
    progress_.eval_loss.reset();
    steps_.record(report);
    if (has_failed)
      say(log_.warning, "step {} has a loss or gradient that is not finite, and was not applied",
          report.step);
    if (options_.on_step) options_.on_step(report);
    if (options_.timings) gather_timings(report);
    sampler_.after_step(report.step, time);
    if (!steps_.on_end || has_diverged()) return;
    steps_.on_end(is_alone);
    if (is_alone) last_finished_ = Clock::now();  // an evaluation is no part of the next step
  }

  // Nothing is queued beside that step, so that its timings are its own.
  bool is_timed(std::int64_t step) const { return options_.timings && step == timed_step_; }

  void gather_timings(const StepReport& report) {
    if (is_timed(report.step) || is_timed(report.step + 1)) trainee_.pipeline.synchronize();
    const std::vector<Timing> timings = sampler_.take_timings();
    if (!is_timed(report.step)) return;
    if (report.skipped && report.step < report.total_steps) {
      ++timed_step_;  // it had no update
      return;
    }
    std::string table = timing_table(timings);
    if (table.ends_with('\n')) table.pop_back();
    say(log_.info, "timings of step {}:\n{}", report.step, table);
  }

  const TrainOptions& options_;
  const Log& log_;
  const Trainee& trainee_;
  const Steps& steps_;
  const LrSchedule& schedule_;
  Optimizer& optimizer_;
  Progress& progress_;
  std::int64_t first_step_;
  std::int64_t timed_step_;
  StepSampler sampler_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_finished_ = started_;
};

}  // namespace

Trainee trainee_of(Job& job, BatchOrder order, Preferences* preferences) {
  const auto batches = std::make_shared<BatchOrder>(std::move(order));
  return {job.pipeline(),
          job.model().decoder().tuned_parameters(),
          job.dtype(),
          job.stop(),
          [&job, batches, preferences](StepReport& report) {
            if (preferences != nullptr)
              return preferences->queue_gradients(batches->next(), report);
            return job.queue_gradients(batches->next(), report);
          },
          [batches](std::int64_t count) { batches->skip(count); },
          {},
          job.cluster(),
          [preferences](StepReport& report) {
            if (preferences != nullptr) preferences->complete(report);
          }};
}

AnyOptimizer make_optimizer(const Trainee& trainee, const TrainOptions& options) {
  AnyOptions chosen = choose_optimizer(options);
  std::vector<AnyGroup> groups(2, {{}, chosen});
  if (double* decay = find_number(groups[1].options, "weight_decay")) *decay = 0;
  for (const auto& [name, parameter] : trainee.parameters)
    groups[parameter.shape().size() >= 2 ? 0 : 1].parameters.push_back(parameter);
  return {std::move(groups), *find_number(chosen, "lr")};
}

bool run_steps(const Trainee& trainee, Optimizer& optimizer, const TrainOptions& options,
               const Steps& steps, const Log& log, Progress& progress) {
  return Loop(trainee, optimizer, options, steps, log, progress).run();
}

}  // namespace rondo
