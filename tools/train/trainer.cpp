#include "rondo/tools/train/trainer.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/tools/train/loop.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/run_folder.h"
#include "rondo/tools/train/say.h"

namespace rondo {
namespace {

constexpr std::int64_t kWarmupPercent = 3;
// By then the runtime has measured the layers, and settled on a plan.
constexpr std::int64_t kTimedStep = 10;

LrSchedule make_schedule(const TrainOptions& options, AnyOptions optimizer, std::int64_t steps) {
  const double lr = *find_number(optimizer, "lr");
  // Only its first rate counts.
  if (std::holds_alternative<RpropOptions>(optimizer)) return {lr, Decay::constant, 0, steps};
  const std::int64_t warmup =
      options.schedule == Decay::constant
          ? 0
          : steps / 100 * kWarmupPercent + steps % 100 * kWarmupPercent / 100;
  return {lr, options.schedule, options.warmup_steps.value_or(warmup), steps};
}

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

// What decides the run's bits, with every default filled in.
Json settings_of(const TrainOptions& options, const Job& job, const LrSchedule& schedule,
                 AnyOptions optimizer) {
  Json settings = {{"model", options.job.model},
                   {"from_scratch", options.from_scratch},
                   {"data", options.job.data.string()},
                   {"train_on", name_in(kTrainOnNames, options.job.train_on)},
                   {"template_time", job.started()},
                   {"max_length", job.max_length()},
                   {"batch_size", options.job.batch_size},
                   {"shuffle", options.shuffle},
                   {"seed", options.seed},
                   {"devices", options.job.runtime.devices},
                   {"dtype", to_string(job.dtype())},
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
  if (job.dtype() == DType::fp16) {
    settings["loss_scale"] = options.loss_scale.value_or(LossScalerOptions().init_scale);
    settings["fp16_accumulation"] = options.job.runtime.fp16_accumulation;
  }
  if (job.split().pieces > 0) {
    settings["micro_batches"] = job.split().pieces;
  } else {
    settings["micro_batch_tokens"] = job.split().tokens;
  }
  return settings;
}

// Fills in what loading has settled.
void adopt(const LanguageModel& model, JobOptions& job) {
  RONDO_CHECK(job.model.empty() && job.map_weights.empty(),
              "the model is loaded already, so leave --model and --map-weights unset");
  RONDO_CHECK(job.dtype.value_or(model.dtype()) == model.dtype(),
              "the model was loaded in {}. For another --dtype, load it again.",
              to_string(model.dtype()));
  job.model = model.folder();
  job.dtype = model.dtype();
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

TrainResult run_training(const TrainOptions& options, const Log& log,
                         const std::shared_ptr<LanguageModel>& loaded) {
  check_train_options(options);
  check_exists(data_of(options.job));
  const bool has_folder = !loaded || !options.out.empty();
  if (has_folder) {
    RunFolder::check(options.out, options.overwrite, options.job.runtime.trace);
    RunFolder::check_other_files(options);
    RunFolder::make_room_for_trace(options.out, options.job.runtime.trace);
  }
  Job job(options.job, &options, log, loaded);
  const Dataset data = job.read_data(data_of(options.job));
  std::optional<Dataset> eval_data;
  if (!eval_data_of(options).empty()) eval_data = job.read_data(eval_data_of(options));
  if (const auto id = data.end_of_turn_id()) job.model().add_stop_token(*id);

  std::vector<Workload> workloads = {training_on(&data, options)};
  if (eval_data) workloads.push_back({&*eval_data});
  const BatchOrder order = workloads.front().order(options.job.batch_size);
  AnyOptions optimizer = choose_optimizer(options);
  const LrSchedule schedule =
      make_schedule(options, optimizer, workloads.front().batches(options.job.batch_size));
  job.plan(workloads);
  say(log.info, "training: {} of {}, max length {}, {}, seed {}",
      count_of(schedule.total_steps, "step"), count_of(options.job.batch_size, "row"),
      job.max_length(),
      job.split().pieces > 0 ? count_of(job.split().pieces, "micro-batch", "es")
                             : fmt::format("micro-batches of up to {} tokens", job.split().tokens),
      options.seed);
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
  job.load_weights(options.seed);

  // A stop up to here leaves an older run in the folder as it was.
  const EvalResult at_start = eval_data ? job.evaluate(*eval_data) : EvalResult();
  job.stop().throw_if_wanted();
  std::optional<RunFolder> folder;
  if (has_folder) {
    folder.emplace(options.out, options.overwrite, options.job.runtime.trace,
                   settings_of(options, job, schedule, optimizer));
  }
  TrainResult result;
  const auto report = [&](const EvalResult& evaluation) {
    if (folder) folder->record_evaluation(result.steps, evaluation.loss);
    say(log.info, "eval loss {:.4f} at step {}", evaluation.loss, result.steps);
    if (options.on_eval) options.on_eval(result.steps, evaluation);
    return evaluation.loss;
  };
  if (eval_data) result.initial_eval_loss = report(at_start);
  job.pipeline().synchronize();
  job.pipeline().take_timings();  // they are not a step's
  const Steps steps{schedule, std::min(kTimedStep, schedule.total_steps),
                    [&](const StepReport& step) {
                      if (folder) folder->record_step(step);
                    }};
  const bool healthy = run_steps(job, options, steps, order, log, result);
  job.pipeline().synchronize();
  const Plan last_plan = job.pipeline().plan();
  result.cancelled = healthy && result.steps < schedule.total_steps;
  const bool succeeded = healthy && !result.cancelled && result.skipped_steps < result.steps;
  // Before anything else can fail.
  if (folder) result.model = folder->save(job.model(), options.save_dtype, succeeded);
  check_outcome(result, healthy);
  if (result.skipped_steps > 0)
    say(log.info, "{} of {} steps were skipped", result.skipped_steps, result.steps);
  if (!options.save_plan.empty()) save_plan(last_plan, options.save_plan);
  try {
    if (eval_data) result.eval_loss = report(job.evaluate(*eval_data));
  } catch (const Cancelled&) {
    result.cancelled = true;
  }
  result.device_bytes = job.device_peak();
  return result;
}

EvalResult run_evaluation(const JobOptions& options, const Log& log,
                          const std::shared_ptr<LanguageModel>& loaded) {
  check_exists(data_of(options));
  check_job_options(options);
  Job job(options, nullptr, log, loaded);
  const Dataset data = job.read_data(data_of(options));
  job.plan({{&data}});
  job.load_weights(0);
  const EvalResult result = job.evaluate(data);
  if (!std::isfinite(result.loss)) {
    fail<Error>("the loss is not finite. {}",
                job.dtype() == DType::fp16 ? "Try --dtype bf16." : "Check the model's weights.");
  }
  return result;
}

}  // namespace

TrainResult train(const TrainOptions& options, const Log& log) {
  return run_training(options, log, nullptr);
}

EvalResult evaluate(const JobOptions& options, const Log& log) {
  return run_evaluation(options, log, nullptr);
}

TrainResult train(CausalLm& model, const TrainOptions& options, const Log& log) {
  RONDO_CHECK(std::ranges::any_of(model.parameters(), &Parameter::trainable),
              "all of the model's parameters are frozen. Load it as trainable.");
  TrainOptions settled = options;
  adopt(*inside_of(model), settled.job);
  return run_training(settled, log, inside_of(model));
}

EvalResult evaluate(const CausalLm& model, const JobOptions& options, const Log& log) {
  JobOptions settled = options;
  adopt(*inside_of(model), settled);
  return run_evaluation(settled, log, inside_of(model));
}

}  // namespace rondo
