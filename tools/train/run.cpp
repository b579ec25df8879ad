#include "rondo/tools/train/run.h"

#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/say.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/resume.h"
#include "rondo/tools/train/run_settings.h"
#include "rondo/tools/train/saver.h"

namespace rondo {
namespace {

// By then the runtime has measured the layers, and settled on a plan.
constexpr std::int64_t kTimedStep = 10;

DiskNeeds disk_needs(const Run& run, const TrainOptions& options) {
  const AnyOptions optimizer = choose_optimizer(options);
  const std::vector<DType> dtypes = run.saved_dtypes();
  DiskNeeds needs;
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    const Shape& shape = run.trainee.parameters[i].parameter.shape();
    needs.model += numel(shape) * size_of(dtypes[i]);
    needs.checkpoint += checkpoint_bytes(shape, run.trainee.dtype, optimizer, options.update);
  }
  return needs;
}

class Conductor {
 public:
  Conductor(Run run, RunFolder& folder, const TrainOptions& options, const Log& log)
      : run_(std::move(run)),
        folder_(folder),
        options_(options),
        log_(log),
        pipeline_(run_.trainee.pipeline),
        cluster_(run_.trainee.cluster),
        optimizer_(make_optimizer(run_.trainee, options)),
        state_{pipeline_, run_.trainee.parameters, run_.trainee.buffers, optimizer_.engine(),
               cluster_.size() > 1 ? std::optional(cluster_.rank()) : std::nullopt} {}

  TrainResult conduct() {
    start();
    bool is_healthy = false;
    try {
      is_healthy = take_steps();
    } catch (const UnreadableBatch& error) {
      if (!saver_ || result_.steps == 0) throw;
      save_unfinished(Saver::Reason::stop);
      fail(
          "{}. The run stopped after step {}, and {} has its weights. Restore the data, and add "
          "--resume.",
          error.what(), result_.steps, result_.model.string());
    }
    compare_last_weights();
    const Plan last_plan = pipeline_.plan();
    result_.cancelled = is_healthy && result_.steps < total_steps();
    if (!is_healthy || result_.cancelled || result_.skipped_steps == result_.steps) {
      save_unfinished(is_healthy ? Saver::Reason::stop : Saver::Reason::divergence);
      check_outcome(is_healthy);
    } else {
      finish();
    }
    if (result_.skipped_steps > 0)
      say(log_.info, "{} of {} steps were skipped", result_.skipped_steps, result_.steps);
    if (!options_.save_plan.empty() && result_.steps > result_.resumed_from)
      save_plan(last_plan, options_.save_plan);
    result_.device_bytes = device_peak(pipeline_);
    result_.host = cluster_.rank();
    result_.hosts = cluster_.size();
    return result_;
  }

 private:
  std::int64_t total_steps() const { return run_.schedule.total_steps; }

  // Of what trains, or with an adapter, of the base too. Nothing on one host.
  Json checksum_on_hosts() {
    if (cluster_.size() == 1) return nullptr;
    std::vector<Parameter> trained;
    for (const NamedParameter& named : state_.parameters) trained.push_back(named.parameter);
    return checksum_of_weights(pipeline_, trained) + run_.identity.value("weights", "");
  }

  // The export takes each weight from the host that owns it, so it is saved whatever this finds.
  void compare_last_weights() {
    if (cluster_.size() == 1) return;
    const std::vector<Json> checksums = cluster_.gather(checksum_on_hosts());
    if (std::ranges::count(checksums, checksums.front()) == cluster_.size())
      return say(log_.info, "all {} hosts end with the same weights", cluster_.size());
    say(log_.warning, "the hosts end with different weights. Check their memory and the network.");
  }

  // A refusal or a stop in here leaves an older run in the folder as it was.
  void start() {
    const Json& record = folder_.record();
    const bool resumes = !record.is_null();
    cluster_.on_lead([&] {
      resumes ? check_same_run(record, run_, options_, log_)
              : folder_.check_start(run_.settings, run_.identity);
      if (!folder_.exists()) return;
      check_disk(disk_needs(run_, options_), options_,
                 resumes ? progress_of(record).result.steps : 0, total_steps(), log_);
    });
    if (const std::string weights = run_.load(); !weights.empty())
      run_.identity["weights"] = weights;
    check_same_on_all(cluster_, {{"the checksum of its first weights", checksum_on_hosts()}});
    std::optional<EvalResult> at_start;
    if (resumes) {
      progress_ = restore_newest(state_, run_, options_, log_);
      result_.resumed_from = result_.steps;
      run_.trainee.skip_batches(result_.steps);
    } else if (run_.evaluate) {
      at_start = run_.evaluate();
    }
    if (cluster_.any(run_.trainee.stop.is_wanted())) throw Cancelled("cancelled");

    // The last evaluation is made again, for the result.
    if (run_.evaluate && result_.steps == total_steps()) progress_.eval_loss.reset();
    folder_.start(run_.settings, run_.identity, progress_);
    if (folder_.exists())
      saver_.emplace(run_, state_, disk_needs(run_, options_), folder_, options_, log_,
                     result_.steps);
    if (at_start) {
      result_.initial_eval_loss = at_start->loss;
      result_.initial_eval_accuracy = at_start->accuracy;
      report(*at_start);
    } else if (is_evaluated(result_.steps) && !progress_.eval_loss) {
      evaluate();  // it was stopped in this one
    }
    pipeline_.synchronize();
    pipeline_.take_timings();  // they are not a step's
  }

  bool take_steps() {
    const Steps steps{
        run_.schedule,
        std::min(result_.steps + kTimedStep, total_steps()),
        [&](const StepReport& step) { folder_.record_step(step, device_peak(pipeline_)); },
        [&](std::int64_t step) { return before_next(step); },
        [&](bool is_alone) { after_step(is_alone); },
        [&](const StepSample& sample) { folder_.record_sample(sample); }};
    cluster_.set_stepping(true);
    const bool is_healthy = run_steps(run_.trainee, optimizer_, options_, steps, log_, progress_);
    pipeline_.synchronize();
    cluster_.set_stepping(false);
    return is_healthy;
  }

  // Of the steps before the last.
  bool is_evaluated(std::int64_t step) const {
    const std::int64_t interval = eval_interval(options_);
    return run_.evaluate && interval > 0 && step % interval == 0 && step < total_steps();
  }

  bool before_next(std::int64_t step) {
    if (is_evaluated(step)) return false;
    if (const auto reason = saver_ ? saver_->reason_for(step, std::nullopt) : std::nullopt)
      saver_->begin(step, *reason);
    return true;
  }

  void after_step(bool is_alone) {
    if (result_.steps == total_steps()) return;
    if (is_evaluated(result_.steps)) evaluate();
    if (!saver_) return;
    if (saver_->has_begun()) {
      saver_->complete(progress_);
    } else if (is_alone) {
      save_if_due();
    }
    saver_->collect(/*waits=*/false);
  }

  void save_if_due() {
    if (const auto reason = saver_->reason_for(result_.steps, progress_.eval_loss))
      saver_->save(progress_, *reason);
  }

  // Empty if it was stopped.
  std::optional<EvalResult> evaluate() {
    EvalResult evaluation;
    try {
      evaluation = run_.evaluate();
    } catch (const Cancelled&) {
      return std::nullopt;
    }
    report(evaluation);
    if (options_.timings) {
      pipeline_.synchronize();
      pipeline_.take_timings();
    }
    return evaluation;
  }

  void report(const EvalResult& evaluation) {
    progress_.eval_loss = evaluation.loss;
    folder_.record_evaluation(result_.steps, evaluation);
    say(log_.info, "eval loss {:.4f}{}{} at step {}", evaluation.loss,
        evaluation.rewards ? fmt::format(", reward accuracy {:.4f}", evaluation.rewards->accuracy)
                           : "",
        evaluation.accuracy ? fmt::format(", accuracy {:.4f}", *evaluation.accuracy) : "",
        result_.steps);
    if (options_.on_eval) options_.on_eval(result_.steps, evaluation);
  }

  void await_checkpoint() {
    saver_->collect(/*waits=*/true);
    if (saver_->saved_step() > 0)
      result_.checkpoint = checkpoint_folder(options_.out, saver_->saved_step());
  }

  void save_model(bool succeeded) {
    try {
      result_.model = folder_.save(run_.save, succeeded);
    } catch (const std::exception& error) {
      if (result_.checkpoint.empty()) throw;
      fail<Error>("{}. Once that is mended, --resume goes on from {}.", error.what(),
                  result_.checkpoint.string());
    }
  }

  // The checkpoint comes first, since whoever stopped the run may not wait long.
  void save_unfinished(Saver::Reason reason) {
    if (!saver_) return;
    saver_->save(progress_, reason);
    await_checkpoint();
    save_model(/*succeeded=*/false);
  }

  void finish() {
    if (saver_) {
      await_checkpoint();
      save_model(/*succeeded=*/true);  // before anything else can fail
    }
    if (const std::optional<EvalResult> last = run_.evaluate ? evaluate() : std::nullopt) {
      result_.eval_loss = last->loss;
      result_.eval_accuracy = last->accuracy;
    }
    result_.cancelled = run_.evaluate && !result_.eval_loss;
    if (!saver_) return;
    result_.cancelled ? saver_->save(progress_, Saver::Reason::stop) : save_if_due();
    await_checkpoint();
  }

  void check_outcome(bool is_healthy) const {
    if (!is_healthy) {
      fail<Error>(
          "stopped at step {}: the gradients are not finite. {} has the weights from before that. "
          "Try a lower --lr.",
          result_.steps, result_.model.empty() ? "The model" : result_.model.string());
    }
    if (!result_.cancelled) {
      fail<Error>(
          "no step was applied: the gradients overflowed fp16 in all {}. Train for more steps, or "
          "lower --loss-scale.",
          result_.steps);
    }
  }

  Run run_;
  RunFolder& folder_;
  const TrainOptions& options_;
  const Log& log_;
  Pipeline& pipeline_;
  Cluster& cluster_;
  AnyOptimizer optimizer_;
  TrainingState state_;
  Progress progress_;
  TrainResult& result_ = progress_.result;
  std::optional<Saver> saver_;
};

}  // namespace

TrainResult conduct(Run run, RunFolder& folder, const TrainOptions& options, const Log& log) {
  Cluster& cluster = run.trainee.cluster;
  Conductor conductor(std::move(run), folder, options, log);
  return telling_hosts(cluster, [&] { return conductor.conduct(); });
}

EvalResult checked(const EvalResult& result, DType dtype) {
  if (!std::isfinite(result.loss)) {
    fail<Error>("the loss is not finite. {}",
                dtype == DType::fp16 ? "Try --dtype bf16." : "Check the model's weights.");
  }
  return result;
}

}  // namespace rondo
