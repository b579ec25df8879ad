#include "rondo/tools/train/advice.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/say.h"

namespace rondo {
namespace {

using Effort = Forecaster::Effort;

// Devices that are this busy have little to gain from anything but faster arithmetic.
constexpr double kBusyEnough = 0.9;
constexpr double kEndlessRate = 1e18;
// `async` changes what is learnt a little, so it should gain at least so much.
constexpr double kAsyncWorthwhile = 1.05;
constexpr std::int64_t kShortestSuggestedRow = 16;
constexpr double kRamStep = 1.02;
// What a step may lose to short rounds, with the RAM that is suggested.
constexpr double kMostSlowdown = 1.03;
// What the program takes on this machine is measured, and differs from one process to the next.
constexpr std::size_t kProgramSlack = std::size_t{16} << 20;
constexpr std::size_t kMostRam = std::size_t{1} << 45;

// Rounded up to what a flag can say in a few digits.
struct RoundSize {
  explicit RoundSize(std::size_t least) {
    int unit = 0;
    while (unit < 2 && least >= std::size_t{64} << (10 * unit + 20)) ++unit;
    const int shift = 10 * unit + 10;
    const std::size_t count = ((least - 1) >> shift) + 1;
    bytes = count << shift;
    flag = fmt::format("{}{}", count, "KMG"[unit]);
  }

  std::size_t bytes;
  std::string flag;
};

// Tries changes to a scenario, mildest first, and keeps the first of each kind that fits.
class RemedySearch {
 public:
  RemedySearch(Forecaster& forecaster, const Scenario& scenario, const Forecast& forecast,
               bool is_hypothetical)
      : forecaster_(forecaster),
        base_(scenario),
        forecast_(forecast),
        is_hypothetical_(is_hypothetical) {}

  std::vector<Remedy> run() {
    try_ram({"", base_});
    const std::vector<Ladder> ladders = all_ladders();
    for (const Ladder& ladder : ladders) {
      for (const Change& change : ladder) {
        if (try_change(change)) break;
      }
    }
    // Where the device and the host are both too small, no one change can do.
    if (!remedies_.empty()) return remedies_;
    for (const Ladder& ladder : ladders) {
      for (const Change& change : ladder) {
        if (try_ram(change)) break;
      }
    }
    return remedies_;
  }

 private:
  struct Change {
    std::string flags;
    Scenario scenario;
  };
  using Ladder = std::vector<Change>;

  Scenario& add(Ladder& ladder, std::string flags) const {
    return ladder.emplace_back(Change{std::move(flags), base_}).scenario;
  }

  Ladder caps() const {
    Ladder ladder;
    const auto add_cap = [&](std::size_t least) {
      const RoundSize cap(least);
      add(ladder, "--device-memory " + cap.flag).job.runtime.device_memory = cap.bytes;
    };
    if (!forecast_.fits_device()) {
      add_cap(forecast_.least_device_memory);
    } else if (base_.hardware.kind == DeviceKind::cpu) {
      for (std::size_t cap = forecast_.machine.device_memory / 2; cap >= 1 << 20; cap /= 2)
        add_cap(cap);
    }
    return ladder;
  }

  Ladder splits() const {
    Ladder ladder;
    const JobOptions& job = base_.job;
    if (job.micro_batches) {
      for (std::int64_t count = *job.micro_batches; count < job.batch_size && count < 1 << 20;) {
        count = std::min(2 * count, job.batch_size);
        add(ladder, fmt::format("--micro-batches {}", count)).job.micro_batches = count;
      }
      return ladder;
    }
    const BatchBounds& bounds = forecast_.surveys.front().largest;
    for (std::int64_t tokens = bounds.tokens; tokens > bounds.max_length;) {
      tokens = std::max(tokens / 2, bounds.max_length);
      add(ladder, fmt::format("--micro-batch-tokens {}", tokens)).job.micro_batch_tokens = tokens;
    }
    return ladder;
  }

  Ladder precisions() const {
    Ladder ladder;
    const bool lags = base_.update == UpdateMode::async;
    if (lags) add(ladder, "--update exact").update = UpdateMode::exact;
    if (base_.dtype() == DType::bf16) return ladder;
    const std::string bf16 = base_.job.runtime.fp16_accumulation
                                 ? "--dtype bf16 and no --fp16-accumulation"
                                 : "--dtype bf16";
    add(ladder, bf16).job.dtype = DType::bf16;
    if (lags) {
      add(ladder, "--update exact " + bf16).update = UpdateMode::exact;
      ladder.back().scenario.job.dtype = DType::bf16;
    }
    return ladder;
  }

  Ladder moments() const {
    Ladder ladder;
    const auto add_narrower = [&](auto adam) {
      const MomentPrecision present = adam.moments;
      adam.moments = MomentPrecision::bf16;
      if (present == MomentPrecision::fp32) add(ladder, "--moments bf16").optimizer = adam;
      adam.moments = MomentPrecision::int8;
      if (present != MomentPrecision::int8 && !adam.amsgrad)
        add(ladder, "--moments int8").optimizer = adam;
    };
    if (!base_.workloads.front().trains) return ladder;
    if (const auto* adamw = std::get_if<AdamWOptions>(&base_.optimizer)) add_narrower(*adamw);
    if (const auto* adam = std::get_if<AdamOptions>(&base_.optimizer)) add_narrower(*adam);
    return ladder;
  }

  Ladder cards() const {
    Ladder ladder;
    if (!is_hypothetical_ || forecast_.fits_device() || base_.hardware.threads > 0) return ladder;
    for (const std::string_view card : card_names()) {
      const std::string name = fmt::format("{}x{}", base_.hardware.machine.devices, card);
      Hardware other = named_hardware(name, base_.job.dtype, base_.job.runtime.fp16_accumulation);
      if (other.machine.device_memory <= base_.hardware.machine.device_memory) continue;
      // With the flag --ram or without it.
      other.machine.host_memory =
          std::min(other.machine.host_memory, base_.hardware.machine.host_memory);
      add(ladder, "--hardware " + name).hardware = other;
    }
    return ladder;
  }

  std::vector<Ladder> all_ladders() const {
    Ladder batches;
    for (std::int64_t rows = base_.job.batch_size / 2; rows > 0; rows /= 2)
      add(batches, fmt::format("--batch-size {}", rows)).job.batch_size = rows;
    Ladder lengths;
    std::int64_t longest = 0;
    for (const Survey& survey : forecast_.surveys)
      longest = std::max(longest, survey.largest.max_length);
    const auto below = static_cast<std::int64_t>(std::bit_floor(std::uint64_t(longest) - 1));
    for (std::int64_t length = below; length >= kShortestSuggestedRow; length /= 2)
      add(lengths, fmt::format("--max-length {}", length)).job.max_length = length;
    Ladder on_disk;
    if (!base_.workloads.front().trains || forecaster_.config().tuning.adapter)
      add(on_disk, "--map-weights DIR").job.map_weights = "DIR";
    return {caps(), splits(), precisions(), moments(), on_disk, batches, lengths, cards()};
  }

  // Empty if the user's plan does not suit the scenario.
  std::optional<Forecast> forecast_of(const Scenario& scenario, Effort effort) {
    try {
      return forecaster_.forecast(scenario, effort);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  bool try_change(const Change& change, bool only_adds_ram = false) {
    if (forecaster_.spare_host_memory(change.scenario) == 0) return false;
    std::optional<Forecast> tried = forecast_of(change.scenario, Effort::rough);
    const auto has_labels = [](const Survey& survey) { return survey.label_tokens > 0; };
    if (!tried || !tried->fits() || !std::ranges::all_of(tried->surveys, has_labels)) return false;
    tried = forecast_of(change.scenario, Effort::full);
    if (!tried || !tried->fits()) return false;
    remedies_.push_back({change.flags, change.scenario, std::move(*tried), only_adds_ram});
    return true;
  }

  // Not the very least RAM, with which rounds might be too short to keep the devices busy.
  bool try_ram(const Change& change) {
    Scenario scenario = change.scenario;
    std::size_t& ram = scenario.hardware.machine.host_memory;
    const std::size_t present = ram;
    ram = kMostRam;
    const std::optional<Forecast> ample = forecast_of(scenario, Effort::rough);
    if (!ample || !ample->fits()) return false;
    const int round = std::min(ample->request.micro_batches, 8 * ample->machine.devices);
    const auto seconds_of = [](const Forecast& forecast) {
      return simulate(forecast.request, forecast.machine, forecast.schedule).seconds;
    };
    const double most_seconds = kMostSlowdown * seconds_of(*ample);
    std::size_t least = std::max(present + 1, ample->host.state() + ample->host.program);
    while (least < kMostRam) {
      const RoundSize size(least);
      ram = size.bytes;
      least = static_cast<std::size_t>(kRamStep * static_cast<double>(ram));
      Scenario tight = scenario;
      if (tight.hardware.threads > 0) tight.hardware.program_bytes += kProgramSlack;
      const std::optional<Forecast> tried = forecast_of(tight, Effort::rough);
      if (!tried || !tried->fits()) continue;
      if (tried->schedule.round_size < round && seconds_of(*tried) > most_seconds) continue;
      const std::string more =
          is_hypothetical_ ? "--ram " + size.flag : format_bytes(ram) + " of host memory";
      const char* joint = change.flags.empty() ? "" : is_hypothetical_ ? " " : " and ";
      if (try_change({change.flags + joint + more, scenario}, change.flags.empty())) return true;
    }
    return false;
  }

  Forecaster& forecaster_;
  const Scenario& base_;
  const Forecast& forecast_;
  bool is_hypothetical_;
  std::vector<Remedy> remedies_;
};

// These make another model, so the search does not try them.
std::string smaller_storage(const Tuning& tuning, const Scenario& scenario) {
  if (!tuning.adapter && scenario.workloads.front().trains)
    return " With --lora-rank, a frozen base takes 2 bytes a parameter.";
  return tuning.uses_nf4
             ? ""
             : " With --quantize nf4, a frozen base takes about half a byte a parameter.";
}

}  // namespace

Speed predict_speed(Forecaster& forecaster, const Scenario& scenario, const Forecast& forecast,
                    int drawn_steps) {
  SimulatedStep step = simulate(forecaster.typical_request(scenario, forecast), forecast.machine,
                                forecast.schedule, drawn_steps);
  return {forecast.surveys.front().all_tokens / step.seconds, std::move(step)};
}

std::string bottleneck(Forecaster& forecaster, const Scenario& scenario, const Forecast& forecast) {
  const PlanRequest request = forecaster.typical_request(scenario, forecast);
  const Machine& machine = forecast.machine;
  const SimulatedStep step = simulate(request, machine, forecast.schedule);
  if (step.busy_share >= kBusyEnough) return "the devices' arithmetic";
  if (forecast.schedule.round_size < machine.devices) {
    return fmt::format("too few micro-batches: {} at a time, for {} devices",
                       forecast.schedule.round_size, machine.devices);
  }
  Machine connected = machine;
  connected.network_rate = kEndlessRate;
  if (2 * (step.seconds - simulate(request, connected, forecast.schedule).seconds) >
      (1 - step.busy_share) * step.seconds)
    return "the network between the hosts";
  // What the devices wait for longest, found by taking each cause away.
  const auto seconds_without = [&](bool links, bool ram) {
    Machine faster = machine;
    if (links) faster.upload_rate = faster.download_rate = kEndlessRate;
    if (ram) faster.host_memory_rate = kEndlessRate;
    return simulate(request, faster, forecast.schedule).seconds;
  };
  const double for_links = step.seconds - seconds_without(true, false);
  const double for_ram = step.seconds - seconds_without(false, true);
  const double for_each_other = seconds_without(true, true) - step.busy_share * step.seconds;
  if (machine.devices > 1 && for_each_other > std::max(for_links, for_ram)) {
    return fmt::format("filling and draining {} devices with {} a step", machine.devices,
                       count_of(request.micro_batches, "micro-batch", "es"));
  }
  return for_links > for_ram ? "the links to the devices"
                             : "the RAM's rate, which the update and the links share";
}

AsyncAdvice weigh_async(Forecaster& forecaster, const Scenario& scenario,
                        const Forecast& forecast) {
  if (scenario.hardware.kind == DeviceKind::cpu)
    return {false, "--update async would not pay: the update and CPU devices share the same cores"};
  const Speed exact = predict_speed(forecaster, scenario, forecast);
  if (exact.step.busy_share * kAsyncWorthwhile > 1)
    return {false, "--update async would not pay: the devices are busy as it is"};
  Scenario lagging = scenario;
  lagging.update = UpdateMode::async;
  const Forecast other = forecaster.forecast(lagging);
  if (!other.fits()) {
    return {false, fmt::format("--update async would not fit: the model alone would take {}",
                               format_bytes(other.host.state()))};
  }
  const double gain =
      predict_speed(forecaster, lagging, other).tokens_per_second / exact.tokens_per_second;
  const long percent = std::lround(100 * (gain - 1));
  if (gain < kAsyncWorthwhile) {
    return {false, fmt::format("--update async would not pay: it is predicted to gain {}%",
                               std::max(0L, percent))};
  }
  return {true,
          fmt::format("--update async would pay: it is predicted to be {}% faster, with {} of "
                      "host memory. Each step then misses the latest update.",
                      percent, format_bytes(other.host.total()))};
}

std::vector<Remedy> find_remedies(Forecaster& forecaster, const Scenario& scenario,
                                  const Forecast& forecast, bool is_hypothetical) {
  return RemedySearch(forecaster, scenario, forecast, is_hypothetical).run();
}

std::string shortfall(Forecaster& forecaster, const Scenario& scenario, const Forecast& forecast) {
  const std::size_t available = forecast.machine.host_memory;
  if (forecaster.spare_host_memory(scenario) == 0) {
    const std::size_t state = forecaster.state(scenario).total();
    const std::int64_t parameters = forecaster.parameter_count(scenario);
    const std::size_t room = available - std::min(available, forecast.host.program);
    if (room == 0) {
      return fmt::format(
          "Rondo itself takes {} of host memory, before any model, and {} is available.",
          format_bytes(forecast.host.program), format_bytes(available));
    }
    const double share = static_cast<double>(room) / static_cast<double>(state);
    return fmt::format(
               "its {} parameters need {} of host memory in {}, and {} is available for them. That "
               "holds "
               "a model of at most {} parameters{}.",
               with_commas(parameters), format_bytes(state), to_string(scenario.dtype()),
               format_bytes(room),
               with_commas(std::llround(share * static_cast<double>(parameters))),
               scenario.workloads.front().trains ? " with this optimizer's state" : "") +
           smaller_storage(forecaster.config().tuning, scenario);
  }
  if (!forecast.fits_device()) return forecast.too_large + '.';
  const std::size_t needed = forecast.host.total();
  return fmt::format("this run needs {} of host memory, {} more than the {} that is available.",
                     format_bytes(needed), format_bytes(needed - available),
                     format_bytes(available));
}

}  // namespace rondo
