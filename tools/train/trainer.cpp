#include "rondo/tools/train/trainer.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/tools/images/image_trainer.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/run.h"
#include "rondo/tools/train/run_folder.h"
#include "rondo/tools/train/say.h"

namespace rondo {
namespace {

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

void refuse_for_text(bool is_given, const char* flag, const JobOptions& job) {
  RONDO_CHECK(!is_given, "{} is for image models, and {} is none. Leave it out.", flag, job.model);
}

TrainResult run_training(const TrainOptions& options, const Log& log,
                         const std::shared_ptr<LanguageModel>& loaded) {
  check_train_options(options);
  refuse_for_text(options.job.image_size.has_value(), "--image-size", options.job);
  refuse_for_text(options.augment.has_value(), "--augment", options.job);
  check_exists(data_of(options.job));
  if (!loaded || !options.out.empty()) RunFolder::prepare(options);
  Job job(options.job, &options, log, loaded);
  const Dataset data = job.read_data(data_of(options.job));
  std::optional<Dataset> eval_data;
  if (!eval_data_of(options).empty()) eval_data = job.read_data(eval_data_of(options));
  if (const auto id = data.end_of_turn_id()) job.model().add_stop_token(*id);

  std::vector<Workload> workloads = {training_on(&data, options)};
  if (eval_data) workloads.push_back({&*eval_data});
  const BatchOrder order = workloads.front().order(options.job.batch_size);
  const LrSchedule schedule =
      make_schedule(options, workloads.front().batches(options.job.batch_size));
  job.plan(workloads);
  say(log.info, "training: {} of {}, max length {}, {}, seed {}",
      count_of(schedule.total_steps, "step"), count_of(options.job.batch_size, "row"),
      job.max_length(),
      job.split().pieces > 0 ? count_of(job.split().pieces, "micro-batch", "es")
                             : fmt::format("micro-batches of up to {} tokens", job.split().tokens),
      options.seed);
  describe_optimizer(options, schedule, log);
  job.load_weights(options.seed);

  Run run{trainee_of(job, order), schedule, settings_of(options, job.dtype(), schedule)};
  run.settings["train_on"] = name_in(kTrainOnNames, options.job.train_on);
  run.settings["template_time"] = job.started();
  run.settings["max_length"] = job.max_length();
  if (job.split().pieces > 0) {
    run.settings["micro_batches"] = job.split().pieces;
  } else {
    run.settings["micro_batch_tokens"] = job.split().tokens;
  }
  if (eval_data) run.evaluate = [&] { return job.evaluate(*eval_data); };
  run.save = [&](const std::filesystem::path& folder) {
    job.model().save(folder, options.save_dtype);
  };
  return conduct(run, options, log);
}

EvalResult run_evaluation(const JobOptions& options, const Log& log,
                          const std::shared_ptr<LanguageModel>& loaded) {
  check_exists(data_of(options));
  check_job_options(options);
  refuse_for_text(options.image_size.has_value(), "--image-size", options);
  Job job(options, nullptr, log, loaded);
  const Dataset data = job.read_data(data_of(options));
  job.plan({{&data}});
  job.load_weights(0);
  return checked(job.evaluate(data), job.dtype());
}

}  // namespace

TrainResult train(const TrainOptions& options, const Log& log) {
  if (images::is_image_job(options.job)) return images::train(options, log);
  return run_training(options, log, nullptr);
}

EvalResult evaluate(const JobOptions& options, const Log& log) {
  if (images::is_image_job(options)) return images::evaluate(options, log);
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
