#include "rondo/runtime/layer_times.h"

#include <algorithm>
#include <optional>

namespace rondo {
namespace {

// A pass writes each of its tensors, and reads it again.
constexpr double kTouches = 2;
constexpr double kHostFlopRate = 50e9;

// A call that fails may never report.
constexpr std::size_t kMostAwaited = 4;
constexpr std::size_t kKeptSamples = 5;
constexpr std::size_t kLeastSamples = 2;

double real(std::size_t bytes) { return static_cast<double>(bytes); }

template <class T>
void keep(std::deque<T>& samples, const T& sample) {
  samples.push_back(sample);
  if (samples.size() > kKeptSamples) samples.pop_front();
}

std::optional<double> lower_median(std::deque<double> samples) {
  if (samples.size() < kLeastSamples) return std::nullopt;
  std::sort(samples.begin(), samples.end());
  return samples[(samples.size() - 1) / 2];
}

// A pass may have waited for memory that a download still held, and the simulation adds such waits
// itself. So one that is much slower for its FLOPs than the median counts at the median's pace.
double mean_seconds(const std::vector<const Timing*>& passes) {
  constexpr double kOutlier = 1.25;
  const bool has_flops =
      std::all_of(passes.begin(), passes.end(), [](const Timing* pass) { return pass->flops > 0; });
  const auto size_of = [&](const Timing* pass) { return has_flops ? pass->flops : 1; };
  std::vector<double> paces;
  paces.reserve(passes.size());
  for (const Timing* pass : passes) paces.push_back((pass->end - pass->begin) / size_of(pass));
  std::sort(paces.begin(), paces.end());
  const double median = paces[(paces.size() - 1) / 2];
  double total = 0;
  for (const Timing* pass : passes) {
    const double usual = median * size_of(pass);
    const double seconds = pass->end - pass->begin;
    total += seconds > kOutlier * usual ? usual : seconds;
  }
  return total / static_cast<double>(passes.size());
}

struct Copy {
  double seconds_per_byte;
  double bytes;
};

// Copies that share the link with others take longer, and the simulation does that sharing itself.
// So the link's pace is that of its faster copies: the one that a quarter of the bytes beat.
double pace_of(std::vector<Copy>& copies) {
  std::sort(copies.begin(), copies.end(),
            [](const Copy& a, const Copy& b) { return a.seconds_per_byte < b.seconds_per_byte; });
  double left = 0;
  for (const Copy& copy : copies) left += copy.bytes / 4;
  const auto last = std::find_if(copies.begin(), copies.end() - 1,
                                 [&](const Copy& copy) { return (left -= copy.bytes) <= 0; });
  return last->seconds_per_byte;
}

constexpr std::array kPassTimes = {&LayerTimes::forward, &LayerTimes::recompute,
                                   &LayerTimes::backward};

}  // namespace

LayerTimes estimated_seconds(const LayerCost& layer, bool on_host, const Machine& machine,
                             double fill) {
  const double flop_rate = on_host ? kHostFlopRate : machine.flop_rate;
  const double memory_rate = on_host ? machine.host_memory_rate : machine.device_memory_rate;
  const double tensors =
      kTouches * real(std::max(layer.kept_bytes, layer.forward_bytes)) + real(layer.input_bytes);
  // Products are bound by arithmetic, or with few tokens by reading their weights.
  const auto pass = [&](double flops, std::size_t state_bytes, double passes) {
    const double products =
        flops > 0 ? std::max(fill * flops / flop_rate, real(state_bytes) / memory_rate) : 0;
    return machine.pass_seconds + products + passes * fill * tensors / memory_rate;
  };
  // In FLOPs at the plain rate.
  const double spared = on_host ? 0 : 1 - 1 / machine.fp16_speedup;
  const double forward = layer.forward_flops - spared * layer.forward_fp16_flops;
  const double fused = layer.fused_flops - spared * layer.fused_fp16_flops;
  const double recomputed = layer.backward_flops - spared * layer.backward_fp16_flops;
  const double backward = std::max(0.0, fused - forward);
  return {pass(forward, layer.weight_bytes, 1),
          pass(std::max(0.0, recomputed - backward), layer.weight_bytes, 1),
          pass(backward, layer.weight_bytes + 2 * layer.gradient_bytes, 2),
          kUpdateBytesPerParameter * real(layer.updated_parameters) / machine.host_memory_rate};
}

std::vector<LayerTimes> layer_seconds(const PlanRequest& request, const Machine& machine) {
  std::vector<LayerTimes> all;
  all.reserve(request.layers.size());
  for (int layer = 0; layer < request.size(); ++layer) {
    LayerTimes& seconds = all.emplace_back(estimated_seconds(
        request.layers[layer], layer < request.host_layers, machine, request.fill));
    if (layer < request.first_trained) seconds.recompute = seconds.backward = 0;
    if (request.corrections.empty()) continue;
    for (const auto figure : {&LayerTimes::forward, &LayerTimes::recompute, &LayerTimes::backward,
                              &LayerTimes::update}) {
      seconds.*figure *= request.corrections[layer].*figure;
    }
  }
  return all;
}

void MeasuredTimes::announce(CallKind kind, double input_bytes, bool is_timed) {
  const std::lock_guard lock(mutex_);
  Calls& calls = calls_[kind];
  calls.input_bytes = input_bytes;
  if (is_timed) calls.awaited.push_back(input_bytes);
  if (calls.awaited.size() > kMostAwaited) calls.awaited.pop_front();
}

void MeasuredTimes::add(CallKind kind, std::span<const Timing> timings) {
  std::map<std::pair<int, std::size_t>, std::vector<const Timing*>> passes;
  std::map<int, double> updates;
  std::optional<double> combine;
  std::array<std::vector<Copy>, 2> copies;
  for (const Timing& timing : timings) {
    const double seconds = timing.end - timing.begin;
    const auto add_pass = [&](std::size_t pass) {
      passes[{timing.layer, pass}].push_back(&timing);
    };
    const auto add_copy = [&](std::size_t direction) {
      const auto bytes = static_cast<double>(timing.bytes);
      if (bytes > 0 && seconds > 0) copies[direction].push_back({seconds / bytes, bytes});
    };
    switch (timing.activity) {
      case Activity::forward:
        add_pass(0);
        break;
      case Activity::recompute:
        add_pass(1);
        break;
      case Activity::backward:
        add_pass(2);
        break;
      case Activity::weights_up:
      case Activity::activations_up:
      case Activity::gradients_up:
        add_copy(0);
        break;
      case Activity::activations_down:
      case Activity::gradients_down:
        add_copy(1);
        break;
      case Activity::combine:
        combine = combine.value_or(0) + seconds;
        break;
      case Activity::update:
        updates[timing.layer] += seconds;
        break;
      case Activity::gradients_across:
      case Activity::weights_across:
        break;
    }
  }

  const std::lock_guard lock(mutex_);
  ++revision_;
  Calls& calls = calls_[kind];
  double input_bytes = calls.input_bytes;
  if (passes.contains({0, 0}) && !calls.awaited.empty()) {
    input_bytes = calls.awaited.front();
    calls.awaited.pop_front();
  }
  for (const auto& [key, each] : passes)
    keep(calls.layers[key.first][key.second], {mean_seconds(each), input_bytes});
  for (const auto& [layer, seconds] : updates) keep(updates_[layer], seconds);
  if (combine) keep(combines_, *combine);
  for (std::size_t direction = 0; direction < copies.size(); ++direction) {
    if (!copies[direction].empty()) keep(copies_[direction], pace_of(copies[direction]));
  }
}

int MeasuredTimes::revision() const {
  const std::lock_guard lock(mutex_);
  return revision_;
}

void MeasuredTimes::correct(PlanRequest& request, const Machine& machine,
                            double largest_input_bytes) const {
  const std::lock_guard lock(mutex_);
  const auto measured = calls_.find(request.settings.kind);
  if (measured == calls_.end()) return;
  std::vector<LayerTimes> corrections(request.layers.size(), {1, 1, 1, 1});
  bool has_any = false;
  for (int layer = 0; layer < request.size(); ++layer) {
    const LayerCost& cost = request.layers[layer];
    const auto estimate = [&](double fill) {
      return estimated_seconds(cost, layer < request.host_layers, machine, fill);
    };
    if (const auto update = updates_.find(layer);
        update != updates_.end() && cost.updated_parameters > 0) {
      const double expected = estimate(1).update;
      corrections[layer].update = lower_median(update->second).value_or(expected) / expected;
    }
    const auto samples = measured->second.layers.find(layer);
    if (samples == measured->second.layers.end()) continue;
    for (std::size_t pass = 0; pass < kPassTimes.size(); ++pass) {
      std::deque<double> ratios;
      for (const Sample& sample : samples->second[pass]) {
        const double fill = largest_input_bytes > 0 ? sample.input_bytes / largest_input_bytes : 1;
        ratios.push_back(sample.seconds / (estimate(fill).*kPassTimes[pass]));
      }
      // A layer of the fused stage has never been recomputed.
      const std::optional<double> ratio = lower_median(std::move(ratios));
      corrections[layer].*kPassTimes[pass] = ratio.value_or(corrections[layer].forward);
      has_any |= ratio.has_value();
    }
  }
  if (!has_any) return;
  request.corrections = std::move(corrections);
  request.combine_seconds = lower_median(combines_);
}

void MeasuredTimes::correct(Machine& machine) const {
  const std::lock_guard lock(mutex_);
  if (const auto pace = lower_median(copies_[0])) machine.upload_rate = 1 / *pace;
  if (const auto pace = lower_median(copies_[1])) machine.download_rate = 1 / *pace;
}

}  // namespace rondo
