#include "rondo/tools/train/loop.h"

#include <chrono>
#include <cmath>

#include "rondo/optim/engine.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/say.h"

namespace rondo {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostSkippedInARow = 5;

AnyOptimizer make_optimizer(const std::vector<Parameter>& parameters, AnyOptions options) {
  std::vector<AnyGroup> groups(2, {{}, options});
  if (double* decay = find_number(groups[1].options, "weight_decay")) *decay = 0;
  for (const Parameter& parameter : parameters) {
    groups[parameter.shape().size() >= 2 ? 0 : 1].parameters.push_back(parameter);
  }
  return {std::move(groups), *find_number(options, "lr")};
}

class Loop {
 public:
  Loop(const TrainOptions& options, const Log& log, const Trainee& trainee, const Steps& steps)
      : options_(options),
        log_(log),
        trainee_(trainee),
        schedule_(steps.schedule),
        record_(steps.record),
        optimizer_(make_optimizer(trainee.parameters, choose_optimizer(options))),
        timed_step_(steps.timed_step) {}

  bool run(TrainResult& result) {
    Queued current = queue(1);
    bool is_stopping = false;
    while (true) {
      const std::int64_t step = current.report.step;
      const bool may_be_last = step == schedule_.total_steps || is_stopping ||
                               failed_in_a_row_ + 1 == kMostSkippedInARow;
      std::optional<Queued> next;
      try {
        if (!may_be_last && !is_timed(step) && !is_timed(step + 1)) next = queue(step + 1);
      } catch (const UnreadableBatch&) {
        finish(current, result);
        throw;
      }
      finish(current, result);
      if (options_.timings) gather_timings(current.report);
      if (failed_in_a_row_ == kMostSkippedInARow) return false;
      if (step == schedule_.total_steps) return 2 * failed_ < step;
      is_stopping = trainee_.stop.is_wanted();
      if (is_stopping && !next) return true;
      current = next ? std::move(*next) : queue(step + 1);
    }
  }

 private:
  struct Queued {
    StepReport report;
    Future<double> loss;
    Future<StepResult> update;
  };

  Queued queue(std::int64_t step) {
    optimizer_.set_lr(schedule_.at(step - 1));
    Queued queued{{.step = step, .total_steps = schedule_.total_steps, .lr = optimizer_.lr()}};
    queued.loss = trainee_.queue_batch(queued.report);
    queued.update = trainee_.pipeline.step(optimizer_, {.clip_norm = options_.clip_norm});
    return queued;
  }

  void finish(Queued& queued, TrainResult& result) {
    StepReport& report = queued.report;
    report.loss = queued.loss.get();
    report.grad_norm = queued.update.get().grad_norm;
    report.skipped = queued.update.get().skipped;
    const Clock::time_point now = Clock::now();
    const std::chrono::duration<double> seconds = now - std::exchange(last_finished_, now);
    const std::chrono::duration<double> elapsed = now - started_;
    report.tokens_per_second = static_cast<double>(report.tokens) / seconds.count();
    report.seconds_left = elapsed.count() / static_cast<double>(report.step) *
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
    failed_ += has_failed ? 1 : 0;
    if (has_failed || !report.skipped) failed_in_a_row_ = has_failed ? failed_in_a_row_ + 1 : 0;
    record_(report);
    if (has_failed)
      say(log_.warning, "step {} has a loss or gradient that is not finite, and was not applied",
          report.step);
    if (options_.on_step) options_.on_step(report);
  }

  // Nothing is queued beside that step, so that its timings are its own.
  bool is_timed(std::int64_t step) const { return options_.timings && step == timed_step_; }

  void gather_timings(const StepReport& report) {
    if (is_timed(report.step) || is_timed(report.step + 1)) trainee_.pipeline.synchronize();
    const std::vector<Timing> timings = trainee_.pipeline.take_timings();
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
  const LrSchedule& schedule_;
  const std::function<void(const StepReport&)>& record_;
  AnyOptimizer optimizer_;
  std::int64_t timed_step_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_finished_ = started_;
  std::int64_t failed_ = 0;
  int failed_in_a_row_ = 0;
};

}  // namespace

Trainee trainee_of(Job& job, BatchOrder order) {
  return {job.pipeline(), job.model().decoder().parameters(), job.dtype(), job.stop(),
          [&job, order = std::move(order)](StepReport& report) mutable {
            const Batch batch = pack(order.next(), job.split());
            report.tokens = batch.tokens;
            return job.pipeline().forward_backward(batch.inputs, batch.labels,
                                                   job.model().decoder().loss(), job.run_options());
          }};
}

bool run_steps(const Trainee& trainee, const TrainOptions& options, const Steps& steps,
               const Log& log, TrainResult& result) {
  return Loop(options, log, trainee, steps).run(result);
}

}  // namespace rondo
