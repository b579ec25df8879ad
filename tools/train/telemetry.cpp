#include "rondo/tools/train/telemetry.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "rondo/core/disk.h"
#include "rondo/core/system.h"
#include "rondo/tools/train/tensorboard.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEventsPrefix = "events.out.tfevents.";
constexpr std::string_view kEventsSuffix = ".rondo";

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void attempt(const std::function<void()>& write) {
  try {
    write();
  } catch (const Error&) {  // metrics.jsonl warns of a full disk
  } catch (const fs::filesystem_error&) {
  }
}

// A part of a record would hide all that follow.
void append_whole(std::optional<File>& file, std::string_view bytes) {
  if (!file) return;
  attempt([&] {
    const std::uint64_t size = file->size();
    try {
      file->write(bytes);
    } catch (const Error&) {
      file->truncate(size);
    }
  });
}

}  // namespace

Telemetry::Telemetry(fs::path folder, std::int64_t step, std::string_view metrics)
    : folder_(std::move(folder)) {
  attempt([&] { open_usage(step); });
  attempt([&] { open_events(step, metrics); });
  if (step == 0) attempt([&] { fs::remove(folder_ / kTimelineFile); });
}

void Telemetry::open_usage(std::int64_t step) {
  usage_ = File::append(folder_ / kUsageFile);
  std::size_t kept = 0;
  for_each_step_line(read_file(usage_->path()), [&](const Json& line, std::size_t end) {
    if (line["step"] <= step) kept = end;
    return kept == end;
  });
  usage_->truncate(kept);
}

// TensorBoard follows files as they grow, in the order of their names, so each start adds one.
void Telemetry::open_events(std::int64_t step, std::string_view metrics) {
  std::vector<fs::path> older;
  for (const fs::path& file : fs::directory_iterator(folder_)) {
    const std::string name = file.filename();
    if (name.starts_with(kEventsPrefix) && name.ends_with(kEventsSuffix)) older.push_back(file);
  }
  const double now = wall_time();
  const bool goes_on = step > 0 && !older.empty();
  if (!goes_on) {
    for (const fs::path& file : older) fs::remove(file);
  }
  events_ = File::append(folder_ / fmt::format("{}{:.6f}{}", kEventsPrefix, now, kEventsSuffix));
  append_whole(events_, tensorboard::file_start(now, goes_on ? step + 1 : 0));
  if (goes_on) return;
  for_each_step_line(metrics, [&](const Json& line, std::size_t /*end*/) {
    add_metrics(line);
    return true;
  });
}

void Telemetry::add_metrics(const Json& line) {
  append_whole(events_, tensorboard::scalars_of(line, wall_time()));
}

void Telemetry::add_usage(std::int64_t step, std::size_t device_bytes) {
  const Json line = {
      {"step", step}, {"host_bytes", resident_bytes()}, {"device_bytes", device_bytes}};
  append_whole(usage_, line.dump() + '\n');
}

void Telemetry::replace_timeline(const StepSample& sample) const {
  const auto microseconds = [&](double time) {
    return std::llround(1e6 *
                        (std::clamp(time, sample.time.begin, sample.time.end) - sample.time.begin));
  };
  Json tracks = Json::object();
  for (const std::string& track : sample.compute_tracks) tracks[track] = Json::array();
  const auto add = [&](const std::string& track, std::string_view activity, Interval time) {
    if (time.end > sample.time.begin && time.begin < sample.time.end)
      tracks[track].push_back({activity, microseconds(time.begin), microseconds(time.end)});
  };
  for (const Timing& timing : sample.timings)
    add(timing.track, to_string(timing.activity), {timing.begin, timing.end});
  for (const Interval& batch : sample.batches) add(kDataTrack, kDataTrack, batch);
  const Json timeline = {{"format_version", kTimelineVersion},
                         {"step", sample.step},
                         {"microseconds", microseconds(sample.time.end)},
                         {"tracks", tracks}};
  attempt([&] { replace_file(folder_ / kTimelineFile, timeline.dump() + '\n'); });
}

}  // namespace rondo
