#include "rondo/tools/report/bottleneck.h"

#include <fmt/core.h>

#include <algorithm>

#include "rondo/tools/train/run_files.h"

namespace rondo::report {
namespace {

constexpr std::string_view kCompute = " compute";
// Devices that compute for less of a step have something worth mending.
constexpr double kBusyEnough = 0.8;

// What work on that track means for the device whose tracks begin with `device`.
Limit limit_of(const std::string& track, const std::string& device) {
  if (track.starts_with(device + ' '))
    return track.ends_with(kCompute) ? Limit::compute : Limit::link;
  if (track.starts_with("network")) return Limit::network;
  if (track == "optimizer" || track == "shared gradients") return Limit::optimizer;
  if (track.starts_with("host layers")) return Limit::host_layers;
  return track == kDataTrack ? Limit::data : Limit::other_devices;
}

void add_shares(const StepTimeline& timeline, const std::string& device, double weight,
                Bottleneck& found) {
  std::vector<std::tuple<double, int, int>> changes = {{timeline.seconds, 0, 0}};
  for (const auto& [track, spans] : timeline.tracks) {
    const auto limit = static_cast<int>(limit_of(track, device));
    for (const Span& span : spans)
      changes.insert(changes.end(), {{span.begin, limit, 1}, {span.end, limit, -1}});
  }
  std::ranges::sort(changes);
  std::array<int, kLimits> under_way{};
  under_way.back() = 1;
  double last = 0;
  for (const auto& [time, limit, change] : changes) {
    const auto first = std::ranges::find_if(under_way, [](int count) { return count > 0; });
    found.shares[first - under_way.begin()] +=
        weight * (time - std::exchange(last, time)) / timeline.seconds;
    under_way[limit] += change;
  }
}

class Adviser {
 public:
  Adviser(const StepTimeline& timeline, const Json& settings) : settings_(settings) {
    for (const auto& [track, spans] : timeline.tracks) {
      if (!track.ends_with(kCompute)) continue;
      on_cpu_ = track.starts_with("cpu");
      for (const Span& span : spans)
        (span.activity == "recompute" ? recomputing_ : computing_) += span.end - span.begin;
    }
  }

  std::vector<std::string> advice_for(Limit limit) && {
    const bool is_exact = is("update", "exact");
    const bool has_adapter = settings_.contains("lora_rank");
    const bool is_text = settings_.contains("max_length");
    switch (limit) {
      case Limit::compute:
        offer(on_cpu_, "It ran on the CPU. A GPU is far faster: `--devices cuda`.");
        offer(on_cpu_ && settings_.contains("threads"), "More `--threads` use more processors.");
        offer(!on_cpu_ && is("dtype", "fp32"), "`--dtype bf16` uses the tensor cores.");
        offer(recomputing_ > computing_ / 10,
              "A larger `--device-memory`, if there is more, lets less be recomputed.");
        offer(!has_adapter && is("from_scratch", false) && is_text,
              "`--lora-rank 16` saves the weights' gradients, a third of the products.");
        offer(!on_cpu_, "Beyond that, it takes more `--devices`.");
        break;
      case Limit::link:
        offer(true,
              "A larger `--batch-size` gives each copy of the weights more work to hide behind.");
        offer(has_adapter && !is("quantize", "nf4"),
              "`--quantize nf4` copies a quarter of the bytes.");
        offer(is("dtype", "fp32") && !on_cpu_, "`--dtype bf16` copies half the bytes.");
        offer(is("host_memory", "staged") || settings_.contains("pinned_limit"),
              "Leave out `--host-memory` and `--pinned-limit`, so that copies come from pinned "
              "memory.");
        break;
      case Limit::network:
      case Limit::optimizer:
      case Limit::host_layers:
        offer(is_exact && !on_cpu_, "`--update async` runs the update beside the next step.");
        offer(true, "A larger `--batch-size` makes fewer updates for the same data.");
        offer(limit != Limit::network && settings_.contains("threads"),
              "More `--threads` speed up the host's work.");
        break;
      case Limit::other_devices:
        offer(is_text,
              "Give a step more micro-batches than there are devices: raise `--batch-size`, or "
              "lower `--micro-batch-tokens`.");
        offer(!is_text, "Give a step more `--micro-batches` than there are devices.");
        offer(is_exact, "`--update async` lets a step begin before the last has ended.");
        break;
      case Limit::data:
        offer(is_text, "Put `--data-cache` on a faster disk.");
        offer(!is_text,
              "Store smaller pictures, on a faster disk, or give their decoding more `--threads`.");
        break;
      case Limit::nothing:
        offer(true,
              "The steps are too short for their fixed costs, or other programs have the "
              "processors. Raise `--batch-size`.");
    }
    return std::move(advice_);
  }

 private:
  bool is(const char* key, const Json& value) const {
    return settings_.value(key, Json()) == value;
  }
  void offer(bool applies, const char* text) {
    if (applies) advice_.emplace_back(text);
  }

  const Json& settings_;
  bool on_cpu_ = false;
  double computing_ = 0;
  double recomputing_ = 0;
  std::vector<std::string> advice_;
};

}  // namespace

const char* name_of(Limit limit) {
  constexpr std::array<const char*, kLimits> kNames = {
      "compute",           "the link",      "the network", "the optimizer",
      "the host's layers", "other devices", "the data",    "overhead"};
  return kNames[static_cast<int>(limit)];
}

Bottleneck find_bottleneck(const StepTimeline& timeline, const Json& settings) {
  std::vector<std::string> devices;
  for (const auto& [track, spans] : timeline.tracks) {
    if (track.ends_with(kCompute))
      devices.push_back(track.substr(0, track.size() - kCompute.size()));
  }
  if (devices.empty()) devices.emplace_back("none");
  Bottleneck found;
  for (const std::string& device : devices)
    add_shares(timeline, device, 1 / static_cast<double>(devices.size()), found);
  const double busy = found.shares.front();
  const auto longest_wait = std::max_element(found.shares.begin() + 1, found.shares.end());
  const auto waited_for = static_cast<Limit>(longest_wait - found.shares.begin());
  found.limit = busy >= kBusyEnough ? Limit::compute : waited_for;
  found.finding =
      fmt::format("The speed is limited by {}. In step {}, {} computed for {:.0f}% of the time",
                  name_of(found.limit), timeline.step,
                  devices.size() == 1 ? "the device" : "the devices", 100 * busy);
  found.finding += *longest_wait < 0.005 ? "."
                                         : fmt::format(", and lost {:.0f}% to {}.",
                                                       100 * *longest_wait, name_of(waited_for));
  found.advice = Adviser(timeline, settings).advice_for(found.limit);
  return found;
}

}  // namespace rondo::report
