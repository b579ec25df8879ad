#include "rondo/runtime/timeline.h"

#include <fmt/core.h>
#if RONDO_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

#include <algorithm>
#include <array>
#include <map>
#include <utility>

namespace rondo {
namespace {

#if RONDO_CUDA
void push_range(const Timing& timing) {
  std::string name = label_of(timing);
  if (timing.micro_batch >= 0) name += fmt::format(", micro-batch {}", timing.micro_batch);
  nvtxRangePushA(name.c_str());
}
void pop_range() { nvtxRangePop(); }
#else
void push_range(const Timing& /*timing*/) {}
void pop_range() {}
#endif

constexpr std::array kColumns = {"forward",   "recompute",   "backward",
                                 "copies up", "copies down", "update"};
using Row = std::array<double, kColumns.size()>;

struct ActivityTraits {
  std::string_view name;
  std::size_t column;
};

ActivityTraits traits_of(Activity activity) {
  switch (activity) {
    case Activity::forward:
      return {"forward", 0};
    case Activity::recompute:
      return {"recompute", 1};
    case Activity::backward:
      return {"backward", 2};
    case Activity::weights_up:
      return {"weights up", 3};
    case Activity::activations_up:
      return {"activations up", 3};
    case Activity::gradients_up:
      return {"gradients up", 3};
    case Activity::activations_down:
      return {"activations down", 4};
    case Activity::gradients_down:
      return {"gradients down", 4};
    case Activity::combine:
      return {"combine", 5};
    case Activity::gradients_across:
      return {"gradients across", 5};
    case Activity::weights_across:
      return {"weights across", 5};
    case Activity::update:
      break;
  }
  return {"update", 5};
}

std::string format_row(std::string_view name, const Row& seconds) {
  std::string line = fmt::format("{:>10}", name);
  for (const double cell : seconds) line += fmt::format(" {:12.3f}", cell * 1e3);
  return line + '\n';
}

}  // namespace

std::string_view to_string(Activity activity) { return traits_of(activity).name; }

std::string label_of(const Timing& timing) {
  const std::string_view name = to_string(timing.activity);
  return timing.layer < 0 ? std::string(name) : fmt::format("{} {}", name, timing.layer);
}

std::string timing_table(std::span<const Timing> timings) {
  std::map<int, Row> layers;
  Row total{};
  for (const Timing& timing : timings) {
    const std::size_t column = traits_of(timing.activity).column;
    layers[std::max(timing.layer, -1)][column] += timing.end - timing.begin;
    total[column] += timing.end - timing.begin;
  }
  const auto other = layers.extract(-1);

  std::string table = "layer (ms)";
  for (const char* column : kColumns) table += fmt::format(" {:>12}", column);
  table += '\n';
  for (const auto& [layer, row] : layers) table += format_row(std::to_string(layer), row);
  if (other) table += format_row("other", other.mapped());
  return table + format_row("total", total);
}

Timeline::Span::Span(Timeline& timeline, Stream& stream, const std::string& track,
                     Activity activity, int layer, int micro_batch, std::size_t bytes)
    : timeline_(timeline), stream_(stream) {
  entry_.timing = {
      .activity = activity, .layer = layer, .micro_batch = micro_batch, .bytes = bytes};
  if (timeline_.enabled_) {
    entry_.timing.track = track;
    entry_.begin = stream_.stamp();
  }
  push_range(entry_.timing);
}

Timeline::Span::~Span() {
  pop_range();
  if (!timeline_.enabled_) return;
  try {
    entry_.end = stream_.stamp();
    const std::lock_guard lock(timeline_.mutex_);
    timeline_.entries_.push_back(std::move(entry_));
  } catch (...) {  // the device has failed, and whoever waits for its results is told
  }
}

std::vector<Timing> Timeline::collect() {
  std::unique_lock lock(mutex_);
  std::vector<Entry> entries = std::exchange(entries_, {});
  lock.unlock();

  std::vector<Timing> timings;
  timings.reserve(entries.size());
  for (Entry& entry : entries) {
    const std::optional<double> begin = entry.begin.seconds();
    const std::optional<double> end = entry.end.seconds();
    if (!begin || !end) continue;
    entry.timing.begin = *begin;
    entry.timing.end = std::max(*begin, *end);  // a GPU's clock may have been set back in between
    timings.push_back(std::move(entry.timing));
  }
  std::stable_sort(timings.begin(), timings.end(),
                   [](const Timing& a, const Timing& b) { return a.begin < b.begin; });
  return timings;
}

}  // namespace rondo
