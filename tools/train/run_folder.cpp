#include "rondo/tools/train/run_folder.h"

#include <unistd.h>

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/resume.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kModel = "model";
constexpr const char* kAdapter = "adapter";
constexpr const char* kStopped = ".stopped";
constexpr const char* kEntries[] = {
    kRunFile,          kMetricsFile,      kModel,     "model.partial", "model.stopped", kAdapter,
    "adapter.partial", "adapter.stopped", kUsageFile, kTimelineFile};

// Neither need exist.
bool is_same_path(const fs::path& a, const fs::path& b) {
  if (a.empty() || b.empty()) return false;
  std::error_code error;
  const fs::path first = fs::weakly_canonical(fs::absolute(a), error);
  return !error && first == fs::weakly_canonical(fs::absolute(b), error);
}

void create_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  RONDO_CHECK(!error, "{}: cannot create the folder: {}. Choose another --out.", path.string(),
              error.message());
}

// Null if the folder holds no run.
Json stored_run(const fs::path& path) {
  if (!fs::is_regular_file(path / kRunFile)) return nullptr;
  const Json run = Json::parse(read_file(path / kRunFile), nullptr, /*allow_exceptions=*/false);
  return run.contains("format_version") && run.contains("settings") ? run : Json();
}

void check_writable(const fs::path& path) {
  const fs::path nearest = nearest_existing(path);
  RONDO_CHECK(fs::is_directory(nearest), "{} is a file. Give --out a folder.", nearest.string());
  RONDO_CHECK(::access(nearest.c_str(), W_OK | X_OK) == 0,
              "{} cannot be written to. Choose another --out.", nearest.string());
}

// Of the whole lines that were written up to that point.
std::size_t bytes_up_to(const Progress& progress, std::string_view metrics) {
  std::size_t bytes = 0;
  const std::int64_t step = progress.result.steps;
  for_each_step_line(metrics, [&](const Json& line, std::size_t end) {
    const bool is_made_again = line.contains("eval_loss") && !progress.eval_loss;
    if (line["step"] < step || (line["step"] == step && !is_made_again)) bytes = end;
    return bytes == end;
  });
  return bytes;
}

// The trace or the saved plan could take the place of another of the run's files.
void check_other_files(const TrainOptions& options) {
  const fs::path& trace = options.job.runtime.trace;
  for (const auto& [flag, file] :
       {std::pair{"--trace", trace}, std::pair{"--save-plan", options.save_plan}}) {
    RONDO_CHECK(!is_same_path(file, options.out), "{0} and --out are both {1}. Choose another {0}.",
                flag, options.out.string());
    std::vector names(std::begin(kEntries), std::end(kEntries));
    names.push_back(kCheckpoints);
    for (const char* name : names) {
      const fs::path entry = options.out / name;
      RONDO_CHECK(!is_same_path(file, entry) && !is_same_path(file.parent_path(), entry),
                  "the run itself writes {}. Choose another {}.", entry.string(), flag);
    }
  }
  RONDO_CHECK(!is_same_path(options.job.adapter / "", options.out / kAdapter / ""),
              "the run would write over its own --adapter, {}. Choose another --out.",
              options.job.adapter.string());
  RONDO_CHECK(!is_same_path(trace, options.save_plan),
              "--trace and --save-plan are both {}. Choose another for one of them.",
              trace.string());
}

}  // namespace

RunFolder::RunFolder(const TrainOptions& options, Log log, Cluster& cluster)
    : path_(options.out),
      trace_(options.job.runtime.trace),
      product_(has_adapter(options) ? kAdapter : kModel),
      overwrites_(options.overwrite),
      resumes_(options.resume),
      log_(std::move(log)),
      cluster_(cluster) {
  if (!exists()) return;
  cluster_.on_lead([&] {
    check_writable(path_);
    if (fs::is_regular_file(path_ / kMetricsFile)) lock();
    record_ = find_record_to_resume(options);
    check_contents();
    check_other_files(options);
    if (is_same_path(trace_, path_ / trace_.filename())) create_folder(path_);
  });
  record_ = cluster_.from_lead(record_);
}

void RunFolder::lock() {
  std::optional<FileLock> lock = FileLock::try_to_take(path_ / kMetricsFile);
  RONDO_CHECK(lock, "{} is in use by another run. Wait for that to end, or choose another --out.",
              path_.string());
  lock_.emplace(std::move(*lock));
}

void RunFolder::check_contents() const {
  // What a run leaves if it is killed as it starts.
  const auto is_nothing = [&](const fs::path& entry) {
    return is_same_path(entry, trace_) || entry.filename() == partial_of(kRunFile) ||
           (entry.filename() == kMetricsFile && fs::is_regular_file(entry) && fs::is_empty(entry));
  };
  if (!fs::exists(path_) || std::all_of(fs::directory_iterator(path_), {}, is_nothing)) return;
  const bool has_checkpoints = !list_checkpoints(path_).empty();
  const bool holds_run = !record_.is_null() || !stored_run(path_).is_null();
  for (const char* name : kEntries) {
    RONDO_CHECK(holds_run || !fs::exists(path_ / name) || is_nothing(path_ / name),
                "{} already exists, and is not part of a run of Rondo's, so it will not be "
                "overwritten. Choose another --out.",
                (path_ / name).string());
  }
  RONDO_CHECK(holds_run || !has_checkpoints,
              "{} has checkpoints, and no run.json. Add --resume, or choose another --out.",
              path_.string());
  // Checkpoints that came after the record was looked for are another run's.
  if (resumes_ && holds_run && has_checkpoints != record_.is_null()) return;
  RONDO_CHECK(
      overwrites_,
      "{} already exists and is not empty. Choose another --out, or add {}--overwrite to {}.",
      path_.string(), has_checkpoints ? "--resume to go on with it, or " : "",
      holds_run ? "replace the run in it" : "write there all the same");
}

void RunFolder::check_start(const Json& settings, const Json& identity) const {
  if (!resumes_) return;
  if (!overwrites_ && fs::exists(path_ / product_)) {
    const Json run = stored_run(path_);
    const auto check = [&](bool is_same, const std::string& difference) {
      RONDO_CHECK(is_same,
                  "{} has no checkpoint to resume from, and its model is of a run {}. Choose "
                  "another --out, or add --overwrite to start over and replace that model.",
                  path_.string(), difference);
    };
    const Json& stored = run.at("settings");
    for (const Json* side : {&stored, &settings}) {
      for (const auto& [key, value] : side->items()) {
        const Json before = stored.value(key, Json());
        check(key == "template_time" || key == "devices" || key == "bucket_size" ||
                  settings.value(key, Json()) == before,
              fmt::format("whose `{}` was {}", key, before.is_null() ? "not set" : before.dump()));
      }
    }
    for (const char* key : {"model", "data"}) {
      check(!run.contains("identity") || run["identity"].value(key, Json()) == identity.at(key),
            fmt::format("whose {} has changed since", key));
    }
  }
  say(log_.info, "{} has no checkpoint yet, so the run starts from its first step", path_.string());
}

void RunFolder::start(const Json& settings, const Json& identity, const Progress& progress) {
  if (exists()) cluster_.on_lead([&] { open(settings, identity, progress); });
}

void RunFolder::open(const Json& settings, const Json& identity, const Progress& progress) {
  if (!lock_) {  // another run may have taken the folder while this one was loading
    create_folder(path_);
    lock();
    check_contents();
  }
  remove_partial_checkpoints(path_);
  const bool starts_over = progress.result.steps == 0;
  if (starts_over) {
    for (const auto& [step, folder] : list_checkpoints(path_)) remove_whole(folder);
  }
  metrics_ = File::append(path_ / kMetricsFile);
  std::string kept = starts_over ? "" : read_file(path_ / kMetricsFile);
  kept.resize(bytes_up_to(progress, kept));
  metrics_->truncate(kept.size());
  const Json run = {
      {"format_version", kRunVersion}, {"settings", settings}, {"identity", identity}};
  // A path need not be UTF-8.
  replace_file(path_ / kRunFile, run.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
  telemetry_.emplace(path_, progress.result.steps, kept);
}

void RunFolder::add_line(const Json& line) {
  if (!metrics_) return;
  telemetry_->add_metrics(line);
  const bool was_failing = !unwritten_.empty();
  const std::uint64_t size = metrics_->size();
  try {
    metrics_->write(unwritten_ += line.dump() + '\n');
    unwritten_.clear();
  } catch (const Error& error) {
    metrics_->truncate(size);
    if (!was_failing)
      say(log_.warning, "{}. Training goes on, and the lines follow once there is room.",
          error.what());
  }
}

void RunFolder::sync() {
  metrics_->sync();
  sync_folder(path_);
}

void RunFolder::record_sample(const StepSample& sample) const {
  if (telemetry_) telemetry_->replace_timeline(sample);
}

void RunFolder::record_step(const StepReport& report, std::size_t device_bytes) {
  Json line = {{"step", report.step},           {"loss", report.loss},
               {"grad_norm", report.grad_norm}, {"lr", report.lr},
               {"tokens", report.tokens},       {"tokens_per_second", report.tokens_per_second}};
  if (report.images > 0) {
    line["images"] = report.images;
    line["images_per_second"] = report.tokens_per_second;
  }
  if (report.aux_loss) line["aux_loss"] = *report.aux_loss;
  if (report.rewards)
    line.update(
        {{"reward_margin", report.rewards->margin}, {"reward_accuracy", report.rewards->accuracy}});
  if (report.loss_scale) line["loss_scale"] = *report.loss_scale;
  if (report.skipped) line["skipped"] = true;
  add_line(line);
  if (telemetry_) telemetry_->add_usage(report.step, device_bytes);
}

void RunFolder::record_evaluation(std::int64_t step, const EvalResult& result) {
  Json line = {{"step", step}, {"eval_loss", result.loss}};
  if (result.rewards)
    line.update({{"eval_reward_margin", result.rewards->margin},
                 {"eval_reward_accuracy", result.rewards->accuracy}});
  if (result.accuracy) line["eval_accuracy"] = *result.accuracy;
  add_line(line);
}

fs::path RunFolder::save(const std::function<void(const fs::path&)>& write, bool succeeded) {
  fs::path target = path_ / (succeeded ? product_ : product_ + kStopped);
  cluster_.together([&] {
    if (!cluster_.is_lead()) return write({});
    publish_folder(target, write);
    // Those are this run's own weights from an earlier step.
    if (succeeded && !record_.is_null()) remove_whole(path_ / (product_ + kStopped));
    if (const fs::path other = path_ / (product_ == kModel ? kAdapter : kModel); fs::exists(other))
      say(log_.warning, "{} is not from this run", other.string());
  });
  return target;
}

}  // namespace rondo
