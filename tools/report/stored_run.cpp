#include "rondo/tools/report/stored_run.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/say.h"
#include "rondo/tools/train/run_files.h"

namespace rondo::report {
namespace {

namespace fs = std::filesystem;

void read_series(const fs::path& file, StoredRun& run, const Log& log) {
  constexpr double kLargestDrawn = 1e100;
  if (!fs::exists(file)) return;
  const std::string text = read_file(file);
  std::size_t taken = 0;
  for_each_step_line(text, [&](const Json& line, std::size_t end) {
    for (const auto& [key, value] : line.items()) {
      if (value.is_number() && std::abs(value.get<double>()) < kLargestDrawn)
        run.series[key].push_back({line["step"], value});
    }
    run.steps = std::max(run.steps, line["step"].get<std::int64_t>());
    run.skipped_steps += line.contains("skipped") ? 1 : 0;
    taken = end;
    return true;
  });
  if (text.find('\n', taken) == std::string::npos) return;
  say(log.warning, "{}, line {}: it is not what Rondo writes, so the report ends before it",
      file.string(), std::ranges::count(std::string_view(text).substr(0, taken), '\n') + 1);
}

StepTimeline read_timeline(const fs::path& file) {
  const Json stored = read_json_object(file);
  RONDO_CHECK(stored.at("format_version") == kTimelineVersion, "it is from a newer Rondo");
  StepTimeline timeline{stored.at("step"), stored.at("microseconds").get<double>() / 1e6};
  RONDO_CHECK(timeline.seconds > 0, "its step took no time");
  const auto seconds = [&](const Json& time) {
    return std::clamp(time.get<double>() / 1e6, 0.0, timeline.seconds);
  };
  for (const auto& [name, spans] : stored.at("tracks").items()) {
    std::vector<Span>& track = timeline.tracks[name];
    for (const Json& span : spans)
      track.push_back(
          {span.at(0), seconds(span.at(1)), std::max(seconds(span.at(1)), seconds(span.at(2)))});
    std::ranges::sort(track, {}, &Span::begin);
  }
  return timeline;
}

}  // namespace

StoredRun read_run(const fs::path& folder, const Log& log) {
  std::error_code error;
  RONDO_CHECK(fs::is_regular_file(folder / kRunFile, error),
              "{} is not a run's folder: it has no {}. Give the --out of `rondo train`, once that "
              "has begun its steps.",
              folder.string(), kRunFile);
  const Json stored = read_json_object(folder / kRunFile);
  RONDO_CHECK(stored.value("format_version", Json()) == kRunVersion &&
                  stored.value("settings", Json()).is_object(),
              "{} is not of format version {}. If a newer Rondo wrote it, use that.",
              (folder / kRunFile).string(), kRunVersion);
  StoredRun run{(folder / "").parent_path(), stored["settings"]};
  if (run.name == ".") run.name = fs::current_path().filename();
  read_series(folder / kMetricsFile, run, log);
  read_series(folder / kUsageFile, run, log);
  try {
    if (fs::exists(folder / kTimelineFile)) run.timeline = read_timeline(folder / kTimelineFile);
  } catch (const std::exception& cause) {
    say(log.warning, "{} is left out: {}", (folder / kTimelineFile).string(), cause.what());
  }
  if (run.timeline && run.timeline->step > run.steps) run.timeline.reset();  // the run went back
  return run;
}

}  // namespace rondo::report
