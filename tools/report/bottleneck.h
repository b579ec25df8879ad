#pragma once

#include <array>

#include "rondo/tools/report/stored_run.h"

namespace rondo::report {

/// What a device does or waits for. Where several are under way, the first counts.
enum class Limit { compute, link, network, optimizer, host_layers, other_devices, data, nothing };
constexpr int kLimits = static_cast<int>(Limit::nothing) + 1;

const char* name_of(Limit limit);

struct Bottleneck {
  /// Of the devices' time, for each Limit.
  std::array<double, kLimits> shares{};
  Limit limit = Limit::nothing;
  /// Sentences, with flags between backticks.
  std::string finding;
  std::vector<std::string> advice;
};

Bottleneck find_bottleneck(const StepTimeline& timeline, const Json& settings);

}  // namespace rondo::report
