#pragma once

#include <filesystem>
#include <optional>

#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/tools/train/run_files.h"
#include "rondo/tools/train/step_sampler.h"

namespace rondo {

/// The files of a run's folder that only `rondo report` and TensorBoard read. No run depends on
/// them, so what cannot be written is left out.
class Telemetry {
 public:
  /// `metrics` is the part of metrics.jsonl that stays, which ends at `step`.
  Telemetry(std::filesystem::path folder, std::int64_t step, std::string_view metrics);

  void add_metrics(const Json& line);
  void add_usage(std::int64_t step, std::size_t device_bytes);
  void replace_timeline(const StepSample& sample) const;

 private:
  void open_usage(std::int64_t step);
  void open_events(std::int64_t step, std::string_view metrics);

  std::filesystem::path folder_;
  std::optional<File> usage_;
  std::optional<File> events_;
};

}  // namespace rondo
