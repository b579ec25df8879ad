#include "rondo/tools/train/resume.h"

#include <fmt/format.h>

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/say.h"
#include "rondo/tools/train/differences.h"
#include "rondo/tools/train/flag_values.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using Keys = std::initializer_list<std::string_view>;

// Any other setting may change freely.
const Keys kOfTheState = {"dtype",      "update",   "optimizer", "from_scratch",
                          "image_size", "quantize", "loss"};
const Keys kOfTheTokens = {"data",          "data_weight", "more_data",   "eval_fraction",
                           "max_length",    "train_on",    "split_turns", "chat_template",
                           "template_args", "columns",     "document",    "skip_bad_rows"};
const Keys kOfTheCourse = {
    "batch_size", "shuffle",           "seed",         "augment",
    "lr",         "schedule",          "warmup_steps", "weight_decay",
    "clip_norm",  "optimizer_options", "lora_dropout", "router_aux_loss_coef",
    "beta"};
const Keys kOfTheRounding = {"micro_batch_tokens", "micro_batches", "fp16_accumulation"};

void compare(const std::string& name, const Json& before, const Json& now, Differences& found) {
  std::ranges::copy(differences({{name, before}}, {{name, now}}), std::back_inserter(found));
}

Differences compare_settings(const Json& record, const Run& run, Keys keys) {
  Differences found;
  for (const std::string_view key : keys) {
    compare(flag_of(key), record.at("settings").value(std::string(key), Json()),
            run.settings.value(std::string(key), Json()), found);
  }
  return found;
}

Differences operator+(Differences first, const Differences& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

[[noreturn]] void refuse_damaged(const TrainOptions& options, const std::string& cause) {
  fail(
      "{}. No checkpoint in {} is whole. Restore one from a copy, or start over with --overwrite "
      "in place of --resume.",
      cause.ends_with('.') ? cause.substr(0, cause.size() - 1) : cause,
      (options.out / kCheckpoints).string());
}

}  // namespace

Json find_record_to_resume(const TrainOptions& options) {
  if (!options.resume) return nullptr;
  const auto checkpoints = list_checkpoints(options.out);
  std::string cause;
  for (auto entry = checkpoints.rbegin(); entry != checkpoints.rend(); ++entry) {
    try {
      return read_record(entry->second);
    } catch (const DamagedSnapshot& error) {
      if (cause.empty()) cause = error.what();
    }
  }
  if (!cause.empty()) refuse_damaged(options, cause);
  return nullptr;
}

TrainOptions with_stored_defaults(TrainOptions options, const Json& record) {
  if (record.is_null()) return options;
  const Json& stored = record.at("settings");
  JobOptions& job = options.job;
  if (!job.dtype)
    job.dtype = read_choice("dtype", kDTypeNames, stored.at("dtype").get<std::string>());
  if (!job.micro_batch_tokens && !job.micro_batches) {
    if (stored.contains("micro_batches")) job.micro_batches = stored["micro_batches"].get<int>();
    if (stored.contains("micro_batch_tokens"))
      job.micro_batch_tokens = stored["micro_batch_tokens"].get<std::int64_t>();
  }
  if (!options.warmup_steps) options.warmup_steps = stored.at("warmup_steps").get<std::int64_t>();
  if (!job.read.template_time && stored.contains("template_time"))
    job.read.template_time = stored["template_time"].get<std::time_t>();
  // A branch on the hub may have moved on.
  const auto id_of = [](const std::string& model) { return model.substr(0, model.find('@')); };
  std::error_code error;
  if (record.at("identity").contains("commit") && !fs::exists(job.model, error) &&
      (job.model == stored.at("model") || job.model == id_of(stored["model"]))) {
    job.model = id_of(job.model) + '@' + record["identity"]["commit"].get<std::string>();
  }
  return options;
}

void check_same_run(const Json& record, const Run& run, const TrainOptions& options,
                    const Log& log) {
  const Json& stored = record.at("identity");
  const std::int64_t step = record.at("progress").at("step");
  const std::string where = checkpoint_folder(options.out, step);
  const char* remedy =
      "Resume with what it was saved with, which run.json lists, or choose another --out";

  Differences of_model;
  compare("its", stored.at("model"), run.identity.at("model"), of_model);
  const Differences of_state = compare_settings(record, run, kOfTheState);
  if (of_state.empty() && stored.contains("weights") && run.identity.contains("weights"))
    compare("the checksum of its first weights", stored["weights"], run.identity["weights"],
            of_model);
  RONDO_CHECK(of_model.empty(), "{} is of another model: {}. {}.", where,
              listed(compare_settings(record, run, {"model"}) + of_model), remedy);
  RONDO_CHECK(of_state.empty(), "{} holds another kind of state: {}. {}.", where, listed(of_state),
              remedy);
  RONDO_CHECK(step <= run.schedule.total_steps,
              "{} is past this run's last step, {}. Raise --steps or --epochs.", where,
              run.schedule.total_steps);

  Differences of_data;
  compare("its", stored.at("data"), run.identity.at("data"), of_data);
  const bool is_other_data = !of_data.empty();
  if (is_other_data) of_data = compare_settings(record, run, kOfTheTokens) + of_data;
  const Differences changes = of_data + compare_settings(record, run, kOfTheCourse);
  RONDO_CHECK(changes.empty() || options.allow_changes,
              "{} was trained {}: {}. {}. If the change is meant, add --allow-changes.", where,
              is_other_data ? "on other data" : "with other settings", listed(changes), remedy);
  Differences allowed = changes + compare_settings(record, run, {"steps"}) +
                        compare_settings(record, run, kOfTheRounding);
  compare("the hosts' device count", stored.value("hosts", Json("that of one host")),
          run.identity.value("hosts", Json("that of one host")), allowed);
  if (stored.contains("hosts") && run.identity.contains("hosts"))
    allowed = allowed + compare_settings(record, run, {"bucket_size"});
  if (!allowed.empty())
    say(log.warning, "the run will differ from an unbroken one: {}", listed(allowed));
  if (options.keep_best && stored.contains("eval_data") &&
      stored["eval_data"] != run.identity.value("eval_data", Json())) {
    say(log.warning, "the data to evaluate on has changed, so --keep-best starts afresh");
  }
}

Progress restore_newest(const TrainingState& state, const Run& run, const TrainOptions& options,
                        const Log& log) {
  Cluster& cluster = run.trainee.cluster;
  std::vector<std::int64_t> steps;
  for (const auto& entry : list_checkpoints(options.out)) steps.insert(steps.begin(), entry.first);
  std::vector<std::pair<fs::path, std::string>> damaged;
  for (const std::int64_t step : cluster.from_lead(steps)) {
    const fs::path folder = checkpoint_folder(options.out, step);
    Json record;
    std::string damage;
    try {
      record = read_record(folder);
      verify_model_files(folder, record);
      check_same_run(record, run, options, {});
      restore(state, folder, record.at("snapshot"));
    } catch (const DamagedSnapshot& error) {
      damage = error.what();
    }
    // A host reads only the files that it needs.
    damage = std::ranges::max(cluster.gather(damage));
    if (!damage.empty()) {
      damaged.emplace_back(folder, damage);
      continue;
    }
    cluster.on_lead([&] {
      for (const auto& [path, cause] : damaged) {
        const fs::path aside = path.string() + ".damaged";
        remove_whole(aside);
        fs::rename(path, aside);
        say(log.warning,
            "{}. That checkpoint is damaged, so step {} is used. It is now {}, which you may "
            "remove.",
            cause, step, aside.string());
      }
    });
    say(log.info, "resuming from {}", folder.string());
    return progress_of(record);
  }
  refuse_damaged(options, damaged.empty() ? "The checkpoints are gone" : damaged[0].second);
}

}  // namespace rondo
