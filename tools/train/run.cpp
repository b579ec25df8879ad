#include "rondo/tools/train/run.h"

#include <cmath>

#include "rondo/core/check.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/run_folder.h"
#include "rondo/tools/train/say.h"

namespace rondo {
namespace {

constexpr std::int64_t kWarmupPercent = 3;
// By then the runtime has measured the layers, and settled on a plan.
constexpr std::int64_t kTimedStep = 10;

void warn_of_slips(const LrSchedule& schedule, const AnyOptions& optimizer, const Log& log) {
  if (schedule.warmup_steps >= schedule.total_steps) {
    say(log.warning, "--warmup-steps {} lasts the whole run of {} steps, so --lr is never reached",
        schedule.warmup_steps, schedule.total_steps);
  }
  if (schedule.lr >= 1 && !std::holds_alternative<AdadeltaOptions>(optimizer))
    say(log.warning, "--lr {} is very large. Is a minus sign missing?", schedule.lr);
}

Json json_of(const Field& field) {
  if (double* const* number = std::get_if<double*>(&field.value)) return **number;
  if (bool* const* flag = std::get_if<bool*>(&field.value)) return **flag;
  return to_string(field);
}

void check_outcome(const TrainResult& result, bool healthy) {
  if (!healthy) {
    fail<Error>(
        "stopped at step {}: the gradients are not finite. {} has the weights from before that. "
        "Try a lower --lr.",
        result.steps, result.model.empty() ? "The model" : result.model.string());
  }
  if (result.skipped_steps == result.steps && !result.cancelled) {
    fail<Error>(
        "no step was applied: the gradients overflowed fp16 in all {}. Train for more steps, or "
        "lower --loss-scale.",
        result.steps);
  }
}

}  // namespace

LrSchedule make_schedule(const TrainOptions& options, std::int64_t steps) {
  AnyOptions optimizer = choose_optimizer(options);
  const double lr = *find_number(optimizer, "lr");
  // Only its first rate counts.
  if (std::holds_alternative<RpropOptions>(optimizer)) return {lr, Decay::constant, 0, steps};
  const std::int64_t warmup =
      options.schedule == Decay::constant
          ? 0
          : steps / 100 * kWarmupPercent + steps % 100 * kWarmupPercent / 100;
  return {lr, options.schedule, options.warmup_steps.value_or(warmup), steps};
}

void describe_optimizer(const TrainOptions& options, const LrSchedule& schedule, const Log& log) {
  AnyOptions optimizer = choose_optimizer(options);
  say(log.info,
      "optimizer: {}, {} updates, lr {}, {} schedule, {} warm-up steps, weight decay {}, clip "
      "norm {}",
      lower_name_of(optimizer), name_in(kUpdateNames, options.update), schedule.lr,
      name_in(kDecayNames, schedule.decay), schedule.warmup_steps, weight_decay_of(optimizer),
      options.clip_norm);
  std::string others;
  for (const Field& field : other_options_of(optimizer))
    others += fmt::format(" {}={}", field.name, to_string(field));
  say(log.info, "optimizer options:{}", others);
  warn_of_slips(schedule, optimizer, log);
}

Json settings_of(const TrainOptions& options, DType dtype, const LrSchedule& schedule) {
  AnyOptions optimizer = choose_optimizer(options);
  Json settings = {{"model", options.job.model},
                   {"from_scratch", options.from_scratch},
                   {"data", options.job.data.string()},
                   {"batch_size", options.job.batch_size},
                   {"shuffle", options.shuffle},
                   {"seed", options.seed},
                   {"devices", options.job.runtime.devices},
                   {"dtype", to_string(dtype)},
                   {"steps", schedule.total_steps},
                   {"optimizer", lower_name_of(optimizer)},
                   {"update", name_in(kUpdateNames, options.update)},
                   {"lr", schedule.lr},
                   {"schedule", name_in(kDecayNames, schedule.decay)},
                   {"warmup_steps", schedule.warmup_steps},
                   {"weight_decay", weight_decay_of(optimizer)},
                   {"clip_norm", options.clip_norm}};
  for (const Field& field : other_options_of(optimizer))
    settings["optimizer_options"][std::string(field.name)] = json_of(field);
  if (dtype == DType::fp16) {
    settings["loss_scale"] = options.loss_scale.value_or(LossScalerOptions().init_scale);
    settings["fp16_accumulation"] = options.job.runtime.fp16_accumulation;
  }
  return settings;
}

TrainResult conduct(const Run& run, const TrainOptions& options, const Log& log) {
  Pipeline& pipeline = run.trainee.pipeline;
  // A stop up to here leaves an older run in the folder as it was.
  const EvalResult at_start = run.evaluate ? run.evaluate() : EvalResult();
  run.trainee.stop.throw_if_wanted();
  std::optional<RunFolder> folder;
  if (!options.out.empty())
    folder.emplace(options.out, options.overwrite, options.job.runtime.trace, run.settings);
  TrainResult result;
  const auto report = [&](const EvalResult& evaluation) {
    if (folder) folder->record_evaluation(result.steps, evaluation);
    say(log.info, "eval loss {:.4f}{} at step {}", evaluation.loss,
        evaluation.accuracy ? fmt::format(", accuracy {:.4f}", *evaluation.accuracy) : "",
        result.steps);
    if (options.on_eval) options.on_eval(result.steps, evaluation);
    return std::pair(evaluation.loss, evaluation.accuracy);
  };
  if (run.evaluate)
    std::tie(result.initial_eval_loss, result.initial_eval_accuracy) = report(at_start);
  pipeline.synchronize();
  pipeline.take_timings();  // they are not a step's
  const Steps steps{run.schedule, std::min(kTimedStep, run.schedule.total_steps),
                    [&](const StepReport& step) {
                      if (folder) folder->record_step(step);
                    }};
  bool healthy = false;
  try {
    healthy = run_steps(run.trainee, options, steps, log, result);
  } catch (const UnreadableBatch& error) {
    pipeline.synchronize();
    if (!folder || result.steps == 0) throw;
    fail(
        "{}. The run stopped after step {}, and {} has its weights. Restore the data, and go on "
        "with that as --model.",
        error.what(), result.steps, folder->save(run.save, /*succeeded=*/false).string());
  }
  pipeline.synchronize();
  const Plan last_plan = pipeline.plan();
  result.cancelled = healthy && result.steps < run.schedule.total_steps;
  const bool succeeded = healthy && !result.cancelled && result.skipped_steps < result.steps;
  // Before anything else can fail.
  if (folder) result.model = folder->save(run.save, succeeded);
  check_outcome(result, healthy);
  if (result.skipped_steps > 0)
    say(log.info, "{} of {} steps were skipped", result.skipped_steps, result.steps);
  if (!options.save_plan.empty()) save_plan(last_plan, options.save_plan);
  try {
    if (run.evaluate) std::tie(result.eval_loss, result.eval_accuracy) = report(run.evaluate());
  } catch (const Cancelled&) {
    result.cancelled = true;
  }
  result.device_bytes = device_peak(pipeline);
  return result;
}

EvalResult checked(const EvalResult& result, DType dtype) {
  if (!std::isfinite(result.loss)) {
    fail<Error>("the loss is not finite. {}",
                dtype == DType::fp16 ? "Try --dtype bf16." : "Check the model's weights.");
  }
  return result;
}

}  // namespace rondo
