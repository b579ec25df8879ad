#include "rondo/tools/train/run_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "rondo/core/check.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;
constexpr const char* kSettings = "run.json";
constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kModel = "model";
constexpr const char* kPartialModel = "model.partial";
constexpr const char* kStoppedModel = "model.stopped";
constexpr const char* kEntries[] = {kSettings, kMetrics, kModel, kPartialModel, kStoppedModel};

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

bool is_run(const fs::path& path) {
  if (!fs::is_regular_file(path / kSettings)) return false;
  const Json run = Json::parse(read_file(path / kSettings), nullptr, /*allow_exceptions=*/false);
  return run.contains("format_version") && run.contains("settings");
}

// The run's `trace` may be there already.
void check_folder(const fs::path& path, bool overwrite, const fs::path& trace) {
  RONDO_CHECK(!path.empty(), "--out is missing");
  std::error_code unreadable;
  fs::path nearest = fs::absolute(path);
  while (!fs::exists(nearest, unreadable)) nearest = nearest.parent_path();
  RONDO_CHECK(fs::is_directory(nearest), "{} is a file. Give --out a folder.", nearest.string());
  RONDO_CHECK(::access(nearest.c_str(), W_OK | X_OK) == 0,
              "{} cannot be written to. Choose another --out.", nearest.string());
  const auto is_trace = [&](const fs::path& entry) { return is_same_path(entry, trace); };
  if (!fs::exists(path) || std::all_of(fs::directory_iterator(path), {}, is_trace)) return;
  const bool holds_run = is_run(path);
  for (const char* name : kEntries) {
    RONDO_CHECK(holds_run || !fs::exists(path / name),
                "{} already exists, and is not part of a run of Rondo's, so it will not be "
                "overwritten. Choose another --out.",
                (path / name).string());
  }
  RONDO_CHECK(overwrite,
              "{} already exists and is not empty. Choose another --out, or add --overwrite to {}.",
              path.string(), holds_run ? "replace the run in it" : "write there all the same");
}

// The trace or the saved plan could take the place of another of the run's files.
void check_other_files(const TrainOptions& options) {
  const fs::path& trace = options.job.runtime.trace;
  for (const auto& [flag, file] :
       {std::pair{"--trace", trace}, std::pair{"--save-plan", options.save_plan}}) {
    RONDO_CHECK(!is_same_path(file, options.out), "{0} and --out are both {1}. Choose another {0}.",
                flag, options.out.string());
    for (const char* name : kEntries) {
      const fs::path entry = options.out / name;
      RONDO_CHECK(!is_same_path(file, entry) && !is_same_path(file.parent_path(), entry),
                  "the run itself writes {}. Choose another {}.", entry.string(), flag);
    }
  }
  RONDO_CHECK(!is_same_path(trace, options.save_plan),
              "--trace and --save-plan are both {}. Choose another for one of them.",
              trace.string());
}

// Checks again, as another run may have taken the folder while this one was loading. Returns the
// file for the metrics.
File start_run(const fs::path& path, bool overwrite, const fs::path& trace, const Json& settings) {
  check_folder(path, overwrite, trace);
  create_folder(path);
  const Json run = {{"format_version", kFormatVersion}, {"settings", settings}};
  // A path need not be UTF-8.
  write_file(path / kSettings, run.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
  return File::create(path / kMetrics);
}

}  // namespace

void RunFolder::prepare(const TrainOptions& options) {
  const fs::path& trace = options.job.runtime.trace;
  check_folder(options.out, options.overwrite, trace);
  check_other_files(options);
  if (is_same_path(trace, options.out / trace.filename())) create_folder(options.out);
}

RunFolder::RunFolder(const fs::path& path, bool overwrite, const fs::path& trace,
                     const Json& settings)
    : path_(path), metrics_(start_run(path, overwrite, trace, settings)) {}

void RunFolder::record_step(const StepReport& report) {
  Json line = {{"step", report.step},           {"loss", report.loss},
               {"grad_norm", report.grad_norm}, {"lr", report.lr},
               {"tokens", report.tokens},       {"tokens_per_second", report.tokens_per_second}};
  if (report.images > 0) {
    line["images"] = report.images;
    line["images_per_second"] = report.tokens_per_second;
  }
  if (report.loss_scale) line["loss_scale"] = *report.loss_scale;
  if (report.skipped) line["skipped"] = true;
  metrics_.write(line.dump() + '\n');
}

void RunFolder::record_evaluation(std::int64_t step, const EvalResult& result) {
  Json line = {{"step", step}, {"eval_loss", result.loss}};
  if (result.accuracy) line["eval_accuracy"] = *result.accuracy;
  metrics_.write(line.dump() + '\n');
}

fs::path RunFolder::save(const std::function<void(const fs::path&)>& write, bool succeeded) {
  fs::path target = path_ / (succeeded ? kModel : kStoppedModel);
  const fs::path partial = path_ / kPartialModel;
  fs::remove_all(partial);
  write(partial);
  // Swapping fails if there is no older model, or if the file system cannot do it.
  if (::renameat2(AT_FDCWD, partial.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
    fs::remove_all(partial);
  } else {
    fs::remove_all(target);
    fs::rename(partial, target);
  }
  return target;
}

}  // namespace rondo
