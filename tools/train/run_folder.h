#pragma once

#include <filesystem>
#include <functional>

#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/tools/train/trainer.h"

namespace rondo {

/// What a run writes: run.json, metrics.jsonl and model/. docs/cli.md describes them.
class RunFolder {
 public:
  /// Throws unless the run may write its folder, its trace and its plan. It changes nothing, but
  /// creates the folder if the trace, which is opened before the run starts, is to lie in it.
  static void prepare(const TrainOptions& options);

  /// Creates the folder, and records the run's settings.
  RunFolder(const std::filesystem::path& path, bool overwrite, const std::filesystem::path& trace,
            const Json& settings);

  void record_step(const StepReport& report);
  void record_evaluation(std::int64_t step, const EvalResult& result);
  /// model/ is either absent or complete: an older one goes only once the new one is on the disk.
  /// A run that has not succeeded leaves it alone, and saves beside it.
  std::filesystem::path save(const std::function<void(const std::filesystem::path&)>& write,
                             bool succeeded);

 private:
  std::filesystem::path path_;
  File metrics_;
};

}  // namespace rondo
