#pragma once

#include <functional>

#include "rondo/core/json.h"

// What the writers and the readers of a run's folder share.

namespace rondo {

constexpr const char* kRunFile = "run.json";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr int kRunVersion = 1;

constexpr const char* kUsageFile = "usage.jsonl";
constexpr const char* kTimelineFile = "step_timeline.json";
constexpr int kTimelineVersion = 1;
/// The timeline's track, and its activity, for making batches.
constexpr const char* kDataTrack = "data";

/// Calls `take` with each whole line of a run's JSONL file, and its end, until one has no `step`
/// or `take` says no.
void for_each_step_line(std::string_view text,
                        const std::function<bool(const Json&, std::size_t end)>& take);

}  // namespace rondo
