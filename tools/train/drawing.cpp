#include "rondo/tools/train/drawing.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "rondo/core/say.h"

namespace rondo {
namespace {

constexpr int kColumns = 80;
constexpr std::size_t kShortestRun = 3;

std::string range_name(int begin, int end) {
  return end - begin == 1 ? fmt::format("{}", begin) : fmt::format("{}-{}", begin, end - 1);
}

// A column shows what runs at its middle.
class Track {
 public:
  Track(double origin, double seconds) : origin_(origin), seconds_(seconds) {}

  void draw(double begin, double end, char letter, const std::string& label) {
    const int first = column(begin);
    const int width = column(end) - first;
    if (width <= 0) return;
    std::string text = letter + (std::ssize(label) < width - 1 ? label : "");
    text.resize(width, '=');
    cells_.replace(first, width, text);
  }
  const std::string& cells() const { return cells_; }

 private:
  int column(double time) const {
    return static_cast<int>(
        std::lround(std::clamp((time - origin_) / seconds_, 0.0, 1.0) * kColumns));
  }

  double origin_;
  double seconds_;
  std::string cells_ = std::string(kColumns, '.');
};

void summarize(const char* kind, const std::vector<LayerRange>& ranges, std::string& text) {
  const auto size = [](const LayerRange& range) { return range.end - range.begin; };
  for (std::size_t first = 0, end = 0; first < ranges.size(); first = end) {
    while (end < ranges.size() && size(ranges[end]) == size(ranges[first])) ++end;
    if (end - first < kShortestRun) end = first + 1;
    const LayerRange& last = ranges[end - 1];
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", kind,
                        range_name(std::min(ranges[first].begin, last.begin),
                                   std::max(ranges[first].end, last.end)));
    if (end - first > 1) text += fmt::format(" by {}", size(last));
  }
}

}  // namespace

std::string draw_step(const SimulatedStep& step, int devices) {
  // A middle step, so that its neighbours' ends show.
  const auto first = std::find_if(step.visits.begin(), step.visits.end(), [](const auto& visit) {
    return visit.step == kDrawnSteps / 2 && visit.device >= 0;
  });
  const bool has_middle = first != step.visits.end();
  const Track idle(has_middle ? first->begin : 0, step.seconds);
  std::vector<Track> tracks(devices, idle);
  for (const SimulatedVisit& visit : step.visits) {
    if (visit.device < 0) continue;
    const Stage& stage = visit.stage;
    const char letter = stage.kind == StageKind::forward ? 'F'
                        : stage.kind == StageKind::fused ? 'X'
                                                         : 'B';
    // The turn carries on from step to step, so any device may be called the first.
    const int device = (visit.device - (has_middle ? first->device : 0) + devices) % devices;
    tracks[device].draw(visit.begin, visit.end, letter, range_name(stage.begin, stage.end));
  }
  Track optimizer = idle;
  for (const SimulatedUpdate& update : step.updates)
    optimizer.draw(update.begin, update.end, 'U', "");

  std::string text;
  for (int device = 0; device < devices; ++device)
    text += fmt::format("device {:<3}{}\n", device, tracks[device].cells());
  return text + fmt::format("optimizer {}\n{:10}0{:>{}}\n{:10}{}\n", optimizer.cells(), "",
                            format_seconds(step.seconds), kColumns - 1, "",
                            "F forward, X fused (FB), B backward, U update, . idle");
}

std::string summarize(const Plan& plan) {
  std::string text;
  summarize("F", plan.forward, text);
  if (plan.fused) summarize("FB", {*plan.fused}, text);
  summarize("B", plan.backward, text);
  return text;
}

}  // namespace rondo
