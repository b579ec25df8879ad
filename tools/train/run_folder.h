#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "rondo/core/disk.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/runtime/hosts/cluster.h"
#include "rondo/tools/train/checkpoint.h"
#include "rondo/tools/train/telemetry.h"

namespace rondo {

/// What a run writes: run.json, metrics.jsonl, the Telemetry, and model/ or adapter/. docs/runs.md
/// describes them. With no `out`, it writes nothing. Of several hosts only the lead writes, but all
/// construct, `start` and `save` it together.
class RunFolder {
 public:
  /// Throws unless the run may write its folder, its trace and its plan, and takes the lock of an
  /// older run there. It changes nothing, but creates the folder if the trace, which is opened
  /// before the run starts, is to lie in it.
  RunFolder(const TrainOptions& options, Log log, Cluster& cluster = Cluster::alone());

  bool exists() const { return !path_.empty(); }
  /// Of the checkpoint to resume from, or null.
  const Json& record() const { return record_; }

  /// Throws if starting over under --resume would replace a model that other settings made.
  void check_start(const Json& settings, const Json& identity) const;
  /// Creates the folder, records the settings, and drops the metrics from after `progress`.
  void start(const Json& settings, const Json& identity, const Progress& progress);

  /// A line that cannot be written waits for the next, with one warning.
  void record_step(const StepReport& report, std::size_t device_bytes);
  void record_sample(const StepSample& sample) const;
  void record_evaluation(std::int64_t step, const EvalResult& result);
  /// Returns once the metrics so far are on the disk. Any thread may call it.
  void sync();

  /// model/ is either absent or complete: an older one goes only once the new one is on the disk.
  /// A run that has not succeeded leaves it alone, and saves beside it.
  std::filesystem::path save(const std::function<void(const std::filesystem::path&)>& write,
                             bool succeeded);

 private:
  void lock();
  void open(const Json& settings, const Json& identity, const Progress& progress);
  void check_contents() const;
  void add_line(const Json& line);

  std::filesystem::path path_;
  std::filesystem::path trace_;
  /// "model" or "adapter".
  std::string product_;
  bool overwrites_;
  bool resumes_;
  Log log_;
  Cluster& cluster_;
  Json record_;
  std::optional<FileLock> lock_;
  std::optional<File> metrics_;
  std::string unwritten_;
  std::optional<Telemetry> telemetry_;
};

}  // namespace rondo
