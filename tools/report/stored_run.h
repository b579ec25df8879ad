#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/json.h"
#include "rondo/core/log.h"

namespace rondo::report {

struct Point {
  double step;
  double value;
};

/// In seconds from the step's start.
struct Span {
  std::string activity;
  double begin;
  double end;
};

struct StepTimeline {
  std::int64_t step = 0;
  double seconds = 0;
  std::map<std::string, std::vector<Span>> tracks;
};

/// What a run's folder holds at this moment.
struct StoredRun {
  std::string name;
  Json settings;
  /// The finite numbers under each key of metrics.jsonl and usage.jsonl.
  std::map<std::string, std::vector<Point>> series;
  std::int64_t steps = 0;
  std::int64_t skipped_steps = 0;
  std::optional<StepTimeline> timeline;
};

/// Takes no lock, and passes over a line that is still being written.
StoredRun read_run(const std::filesystem::path& folder, const Log& log);

}  // namespace rondo::report
