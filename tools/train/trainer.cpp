#include "rondo/tools/train/trainer.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/tools/data/row_encoder.h"
#include "rondo/tools/images/image_trainer.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/preferences.h"
#include "rondo/tools/train/resume.h"
#include "rondo/tools/train/run.h"
#include "rondo/tools/train/run_folder.h"
#include "rondo/tools/train/run_settings.h"

namespace rondo {
namespace {

void refuse_for_text(bool is_given, const char* flag, const JobOptions& job) {
  RONDO_CHECK(!is_given, "{} is for image models, and {} is none. Leave it out.", flag, job.model);
}

Json identity_of(Job& job, const TrainingData& all) {
  const Dataset& data = all.train;
  Json config = job.model().files().config();
  for (const char* key : {"transformers_version", "_name_or_path", "use_cache"}) config.erase(key);
  const DataSummary& summary = data.summary();
  Json identity = {{"model", {{"config.json", config}}},
                   {"data",
                    {{"rows", summary.rows},
                     {"tokens", summary.tokens},
                     {"label tokens", summary.label_tokens},
                     {"checksum", data.checksum()}}}};
  if (const AdapterConfig* adapter = job.model().adapter()) {
    Json& own = identity["model"][kAdapterConfig] = adapter->json();
    for (const char* key : {"base_model_name_or_path", "lora_dropout"}) own.erase(key);
  }
  if (const NewTokens& added = job.model().config().tuning.new_tokens; !added.texts.empty())
    identity["model"]["added tokens"] = added.texts;
  if (all.eval) identity["eval_data"] = all.eval->checksum();
  if (job.share().hosts() > 1) identity["hosts"] = job.share().devices;
  if (job.commit()) identity["commit"] = *job.commit();
  return identity;
}

TrainResult run_training(const TrainOptions& given, const Log& own_log,
                         const std::shared_ptr<LanguageModel>& loaded, Cluster& cluster) {
  const Log log = cluster.is_lead() ? own_log : Log();
  check_train_options(given);
  refuse_for_text(given.job.image_size.has_value(), "--image-size", given.job);
  refuse_for_text(given.augment.has_value(), "--augment", given.job);
  check_exists(data_of(given.job));
  RONDO_CHECK(
      !given.out.empty() || (loaded && given.save_every == 0 && !given.resume && !given.keep_best),
      "--out is missing");
  check_same_options(cluster, given);
  RunFolder folder(given, log, cluster);
  const TrainOptions options = with_stored_defaults(given, folder.record());
  JobOptions own = options.job;
  Membership member = take_place(cluster, options.hosts, own, own_log);
  Job job(own, &options, log, loaded, std::move(member));
  const TrainingData data = read_training_data(options, job.data_context());
  ModelFiles& files = job.model().files();
  if (const auto text = read_chat_template(options.job.read)) files.set_chat_template(*text);
  const AdapterConfig* adapter = job.model().adapter();
  if (const auto id = data.train.end_of_turn_id();
      id && files.add_stop_token(*id) && adapter != nullptr && !adapter->has_whole(kHeadName)) {
    say(log.warning,
        "the chat template ends a turn with token {}, at which this model does not stop, and its "
        "frozen head may not learn to write it. Add --train-modules embed_tokens,lm_head.",
        *id);
  }
  if (adapter != nullptr && options.from_scratch)
    say(log.warning, "with --from-scratch the frozen base is random, and is not saved");

  std::vector<Workload> workloads = {training_on(&data.train, options)};
  if (data.eval) workloads.push_back({&*data.eval});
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

  std::optional<Preferences> preferences;
  if (options.loss == LossKind::dpo) preferences.emplace(job, workloads, beta_of(options), log);
  Run run{trainee_of(job, order, preferences ? &*preferences : nullptr), schedule,
          settings_of(options, job.dtype(), schedule), identity_of(job, data)};
  run.settings["model"] = given.job.model;  // not the commit that resuming has pinned
  add_tuning_settings(options, job.model().adapter(), run.settings);
  add_reading_settings(job.options(), run.settings);
  run.settings["max_length"] = job.max_length();
  if (job.split().pieces > 0) {
    run.settings["micro_batches"] = job.split().pieces;
  } else {
    run.settings["micro_batch_tokens"] = job.split().tokens;
  }
  if (cluster.size() > 1) run.settings["bucket_size"] = options.hosts.bucket_size;
  check_same_on_all(cluster,
                    {{"the model's", run.identity["model"]},
                     {"the data's", run.identity["data"]},
                     {"the checksum of --eval-data", run.identity.value("eval_data", Json())}});
  check_same_on_all(cluster, shared_part_of(run.settings));
  if (data.eval)
    run.evaluate = [&] {
      return preferences ? preferences->evaluate(*data.eval) : job.evaluate(*data.eval);
    };
  run.load = [&] {
    job.load_weights(options.seed);
    if (preferences) {
      const Json& record = folder.record();
      preferences->score_references(
          record.is_null() ? "" : checkpoint_folder(options.out, progress_of(record).result.steps));
    }
    // A model in memory may have been trained since.
    if (loaded || (options.from_scratch && adapter == nullptr)) return std::string();
    std::vector<Parameter> base;
    for (const NamedParameter& named : job.model().decoder().base_parameters())
      base.push_back(named.parameter);
    return checksum_of_weights(job.pipeline(), base);
  };
  run.save = [&](const std::filesystem::path& to) { job.save(to, options.save_dtype); };
  run.write_model_files = [&](const std::filesystem::path& to) {
    job.model().write_checkpoint_files(to);
    if (preferences) preferences->save_references(to);
  };
  run.saved_dtypes = [&] { return job.model().saved_dtypes(options.save_dtype); };
  return conduct(std::move(run), folder, options, log);
}

TrainResult train_on_hosts(TrainOptions options, const Log& log) {
  const std::unique_ptr<Cluster> cluster = join_hosts(options);
  if (!cluster->is_lead()) {
    options.on_step = {};
    options.on_eval = {};
    options.save_plan.clear();
  }
  return telling_hosts(*cluster, [&] {
    TrainResult result = run_training(options, log, nullptr, *cluster);
    cluster->leave();
    return result;
  });
}

EvalResult run_evaluation(const JobOptions& options, const Log& log,
                          const std::shared_ptr<LanguageModel>& loaded) {
  check_exists(data_of(options));
  check_job_options(options);
  refuse_for_text(options.image_size.has_value(), "--image-size", options);
  Job job(options, nullptr, log, loaded);
  const Dataset data = read_job_data(test_data_of(options), job.data_context());
  job.plan({{&data}});
  job.load_weights(0);
  return checked(job.evaluate(data), job.dtype());
}

}  // namespace

TrainResult train(const TrainOptions& options, const Log& log) {
  if (!images::is_image_job(options.job)) {
    return has_hosts(options) ? train_on_hosts(options, log)
                              : run_training(options, log, nullptr, Cluster::alone());
  }
  RONDO_CHECK(!has_hosts(options),
              "{} is an image model, which trains on one host. Start one process, or if each is to "
              "be a run of its own, add --alone.",
              options.job.model);
  RONDO_CHECK(!is_given(options.lora) && options.router_aux_loss_coef == 0 &&
                  options.loss == LossKind::cross_entropy && options.add_tokens.empty(),
              "LoRA, --loss, --add-tokens and --router-aux-loss-coef are for language models, and "
              "{} is an image model. "
              "Leave them out.",
              options.job.model);
  return images::train(options, log);
}

EvalResult evaluate(const JobOptions& options, const Log& log) {
  if (images::is_image_job(options)) return images::evaluate(options, log);
  return run_evaluation(options, log, nullptr);
}

TrainResult train(CausalLm& model, const TrainOptions& options, const Log& log) {
  RONDO_CHECK(std::ranges::any_of(model.parameters(), &Parameter::trainable),
              "all of the model's parameters are frozen. Load it as trainable.");
  RONDO_CHECK(!has_hosts(options),
              "a model in memory has all its masters, and so trains on one host. Name the model in "
              "the options.");
  TrainOptions settled = options;
  adopt(*inside_of(model), settled.job);
  const AdapterConfig* adapter = inside_of(model)->adapter();
  const std::int64_t rank = adapter != nullptr ? adapter->rank() : 0;
  RONDO_CHECK(!is_given(options.lora) ||
                  (rank > 0 && (options.lora.rank == 0 || options.lora.rank == rank)),
              "the model was loaded without that adapter. Give the LoRA options when loading it.");
  RONDO_CHECK(
      options.add_tokens.empty() || inside_of(model)->config().tuning.new_tokens.first_id > 0,
      "the model was loaded without --add-tokens. Give that when loading it.");
  settled.lora = {.rank = rank};
  settled.add_tokens.clear();
  return run_training(settled, log, inside_of(model), Cluster::alone());
}

EvalResult evaluate(const CausalLm& model, const JobOptions& options, const Log& log) {
  JobOptions settled = options;
  adopt(*inside_of(model), settled);
  return run_evaluation(settled, log, inside_of(model));
}

}  // namespace rondo
