#include "rondo/tools/train/forecast.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parameter_block.h"
#include "rondo/kernels/attention.h"
#include "rondo/models/balancing.h"
#include "rondo/models/pairs.h"
#include "rondo/optim/rules.h"
#include "rondo/runtime/hosts/link.h"
#include "rondo/runtime/hosts/shards.h"
#include "rondo/runtime/plan_search.h"
#include "rondo/runtime/planner.h"
#include "rondo/runtime/profile.h"

namespace rondo {
namespace {

// A visit's gradients take about as long to download as one micro-batch of this size to compute.
constexpr std::int64_t kDefaultMicroBatchTokens = 4096;
// Should a later batch of a longer run be larger still, it is planned for when it comes.
constexpr std::int64_t kMostSurveyedBatches = 100'000;
constexpr std::int64_t kMostImaginedRows = 1 << 16;
constexpr std::int64_t kLongestImaginedRow = 1 << 22;
constexpr std::int64_t kMostImaginedTokens = 1 << 26;

double real(std::int64_t count) { return static_cast<double>(count); }
std::size_t less(std::size_t bytes, std::size_t taken) { return bytes - std::min(bytes, taken); }

Survey survey_full_rows(std::int64_t all_rows, std::int64_t length, const Split& split,
                        const Share& share) {
  const std::int64_t rows = ceil_div(all_rows, share.hosts());
  const std::int64_t count = split.pieces > 0
                                 ? std::min<std::int64_t>(split.pieces, rows)
                                 : ceil_div(rows, std::max<std::int64_t>(1, split.tokens / length));
  const std::int64_t each = ceil_div(rows, count);
  return {{count, each, each * length, each * (length - 1), length},
          real(rows * length),
          real(rows * (length - 1)),
          real(length),
          INT64_MAX,
          true,
          real(all_rows * length)};
}

// `max_length` may be less than the data was read with.
Survey survey_data(const Workload& workload, std::int64_t batch_size, std::int64_t max_length,
                   const Split& split, const Share& share) {
  Survey survey;
  BatchOrder order = workload.order(batch_size);
  survey.batches = workload.batches(batch_size);
  survey.is_complete = survey.batches <= kMostSurveyedBatches;
  const std::int64_t batches = std::min(survey.batches, kMostSurveyedBatches);
  for (std::int64_t i = 0; i < batches; ++i) {
    std::vector<Row> rows = order.next();
    for (const Row& row : rows)
      survey.all_tokens += real(std::min(std::ssize(row.input_ids), max_length)) / real(batches);
    rows = share.of(rows);
    for (Row& row : rows) {
      const std::int64_t length = std::min(std::ssize(row.input_ids), max_length);
      row = {row.input_ids.first(length), row.labels.first(length)};
      survey.tokens += real(length);
      survey.label_tokens += real(count_labels(row));
      survey.row_length += real(length * length);
    }
    survey.largest.include(rows, split);
  }
  survey.row_length /= survey.tokens;
  survey.tokens /= real(batches);
  survey.label_tokens /= real(batches);
  return survey;
}

CallSettings settings_of(const Scenario& scenario, bool trains, bool saves_attention) {
  return {.kind = trains ? CallKind::training : CallKind::inference,
          .update = scenario.update,
          .plan = scenario.plan,
          .is_training = trains,
          .saves_attention = saves_attention};
}

// A stage's `device_bytes` is a bound, with room for gaps. This is what its visit holds.
DeviceParts parts_of(const PlanRequest& request, const Stage& stage) {
  const bool backward = stage.kind != StageKind::forward;
  DeviceParts parts;
  std::size_t kept = 0;
  for (int index = stage.begin; index < stage.end; ++index) {
    const LayerCost& layer = request.layers[index];
    parts.weights += layer.weight_bytes;
    if (backward) parts.gradients += layer.gradient_bytes;
    const std::size_t from_neighbour =
        stage.kind == StageKind::fused || index == stage.begin ? 0 : layer.input_bytes;
    parts.activations =
        std::max(parts.activations,
                 kept + from_neighbour + (backward ? layer.backward_bytes : layer.forward_bytes));
    if (stage.kind == StageKind::fused) kept += layer.kept_bytes;
  }
  parts.activations += (request.micro_batches > 1 ? 2 : 1) * stage.inbox_bytes;
  return parts;
}

// That share of the weights that fit in `room`, rounded up to whole layers.
std::size_t prefetched_bytes(const PlanRequest& request, const Stage& stage, std::size_t room,
                             double share) {
  const auto sum = [&](const auto& goes_on) {
    std::size_t bytes = 0;
    for (int layer = stage.begin; layer < stage.end; ++layer) {
      const std::size_t more = bytes + request.layers[layer].weight_bytes;
      if (more > room || !goes_on(bytes)) break;
      bytes = more;
    }
    return bytes;
  };
  const double wanted = share * static_cast<double>(sum([](std::size_t) { return true; }));
  return sum([&](std::size_t bytes) { return static_cast<double>(bytes) < wanted; });
}

struct DeviceUse {
  DeviceParts fullest;
  /// How far each arena is used from either end. On CPU devices, that is host memory.
  std::vector<std::array<std::size_t, 2>> reaches;
};

// Follows the visits round the devices until every pairing has come up. A visit that has been
// prefetched lies at the other end of the arena from the one before it; see DeviceWorker.
void add_visits(DeviceUse& use, const PlanRequest& request, const Machine& machine,
                const Schedule& schedule, std::int64_t batches) {
  std::vector<Stage> turns;
  std::vector<DeviceParts> own;
  for (const Stage& stage : schedule.stages) {
    if (stage.on_host) continue;
    turns.push_back(stage);
    own.push_back(parts_of(request, stage));
  }
  const std::size_t devices = machine.devices;
  const std::size_t rounds = ceil_div(request.micro_batches, schedule.round_size);
  const std::size_t step = turns.size() * std::min(rounds, devices + 1);
  const bool waits_for_update =
      request.first_trained < request.size() && request.settings.update == UpdateMode::exact;
  // The last share goes up once the last micro-batch has given back its memory.
  const double early_share = 1 - 1.0 / schedule.round_size;

  const std::size_t visits = step * std::min<std::size_t>(batches, 2 * devices + 1);

  use.reaches.resize(devices);
  for (std::size_t device = 0; device < devices; ++device) {
    std::array<std::size_t, 2>& reach = use.reaches[device];
    std::size_t end = 0;
    for (std::size_t visit = device; visit < visits; visit += devices) {
      DeviceParts parts = own[visit % turns.size()];
      parts.shelf = schedule.shelf_bytes;
      reach[end] = std::max(reach[end], parts.total() - (end == 0 ? 0 : parts.shelf));
      const Stage& next = turns[(visit + devices) % turns.size()];
      const bool is_known = visit + devices < visits &&
                            (visit + devices) / step <= visit / step + (waits_for_update ? 0 : 1);
      const std::size_t taken = parts.shelf + turns[visit % turns.size()].device_bytes;
      const std::size_t room = is_known ? less(machine.device_memory, taken) : 0;
      const std::size_t all = prefetched_bytes(request, next, room, 1);
      parts.prefetched = prefetched_bytes(request, next, room, early_share);
      if (all > parts.prefetched + parts.activations) {
        parts.prefetched = all;
        parts.activations = 0;
      }
      if (parts.total() > use.fullest.total()) use.fullest = parts;
      end = all > 0 ? 1 - end : 0;
    }
  }
}

std::string list_parts(std::size_t total,
                       std::initializer_list<std::pair<std::size_t, const char*>> parts) {
  std::string text = format_bytes(total);
  const char* separator = ": ";
  for (const auto& [bytes, name] : parts) {
    if (bytes > 0)
      text += fmt::format("{}{} {}", std::exchange(separator, ", "), format_bytes(bytes), name);
  }
  return text;
}

}  // namespace

std::int64_t default_max_length(std::int64_t max_positions) {
  return std::clamp<std::int64_t>(max_positions, 2, 4096);
}

bool can_imagine_rows(std::int64_t batch_size, std::int64_t max_length) {
  return batch_size <= kMostImaginedRows && max_length <= kLongestImaginedRow &&
         batch_size * max_length <= kMostImaginedTokens;
}

const Decoder& Forecaster::decoder(DType dtype) {
  std::unique_ptr<Decoder>& decoder = decoders_[dtype];
  if (!decoder) decoder = std::make_unique<Decoder>(config_, dtype);
  return *decoder;
}

std::int64_t Forecaster::parameter_count(const Scenario& scenario) {
  return count_elements(decoder(scenario.dtype()).base_parameters());
}

Batch Forecaster::example(const BatchBounds& bounds, bool trains) const {
  if (config_.tuning.compares_pairs) return example_of_pairs(bounds);
  Batch batch = bounds.example();
  if (trains && config_.tuning.balancing_coefficient > 0)
    batch.inputs = balance(batch.inputs, {}, config_).inputs;
  return batch;
}

std::int64_t Forecaster::max_length(const JobOptions& job) const {
  return job.max_length.value_or(default_max_length(config_.max_positions));
}

double Forecaster::owned_share(const Scenario& scenario) {
  const int hosts = scenario.share.hosts();
  if (!std::holds_alternative<AdafactorOptions>(scenario.optimizer)) return 1.0 / hosts;
  std::vector<Parameter> trained;
  for (const NamedParameter& named : decoder(scenario.dtype()).tuned_parameters())
    trained.push_back(named.parameter);
  return Shards(trained, hosts, /*whole_parameters=*/true).largest_share();
}

HostParts Forecaster::state(const Scenario& scenario) {
  const Decoder& model = decoder(scenario.dtype());
  const bool is_mapped = !scenario.job.map_weights.empty();
  const std::size_t all_weights = model.weight_bytes();
  if (!scenario.workloads.front().trains) return {is_mapped ? 0 : all_weights};
  const LayerList layers = list_layers(model.layers(), model.loss(), true);
  const auto state_bytes = [&](UpdateMode update) {
    return request_for(layers, std::vector<LayerCost>(layers.size()), 1, {.update = update})
        .state_bytes;
  };
  const std::size_t exact = state_bytes(UpdateMode::exact);
  const std::size_t trained = state_bytes(UpdateMode::async) - exact;  // one copy of them
  std::size_t moments = 0;
  for (const NamedParameter& named : model.tuned_parameters())
    moments += rondo::state_bytes(scenario.optimizer, named.parameter.shape());
  const int hosts = scenario.share.hosts();
  const std::size_t network =
      hosts > 1 && scenario.bucket_bytes > 0
          ? Link::lane_bytes(std::min(scenario.bucket_bytes, trained), hosts)
          : 0;
  if (is_mapped && !config_.tuning.adapter) return {.optimizer = moments};  // only they stay in RAM
  return {.weights = (is_mapped ? trained : all_weights) +
                     (scenario.update == UpdateMode::async ? trained : 0),
          .gradients = trained,
          .optimizer = static_cast<std::size_t>(real(exact - all_weights - trained + moments) *
                                                owned_share(scenario)),
          .network = network};
}

std::size_t Forecaster::spare_host_memory(const Scenario& scenario) {
  const Hardware& hardware = scenario.hardware;
  return less(hardware.machine.host_memory, hardware.program_bytes + state(scenario).total());
}

std::size_t Forecaster::device_memory(const Scenario& scenario) {
  const Machine& machine = scenario.hardware.machine;
  if (const std::size_t given = scenario.job.runtime.device_memory; given > 0)
    return std::min(given, machine.device_memory);
  return machine.devices_use_host_memory ? spare_host_memory(scenario) / 2 / machine.devices + 1
                                         : machine.device_memory;
}

const Survey& Forecaster::survey(const Scenario& scenario, std::size_t workload,
                                 const Split& split) {
  const Workload& batches = scenario.workloads[workload];
  const std::int64_t rows = scenario.job.batch_size;
  const std::int64_t length = max_length(scenario.job) * (config_.tuning.compares_pairs ? 2 : 1);
  const auto [entry, is_new] = surveys_.try_emplace(
      {batches.data,
       {static_cast<std::int64_t>(workload), rows, length, split.tokens, split.pieces}});
  if (is_new) {
    entry->second = batches.data != nullptr
                        ? survey_data(batches, rows, length, split, scenario.share)
                        : survey_full_rows(rows, length, split, scenario.share);
  }
  return entry->second;
}

PlanRequest Forecaster::request(const Scenario& scenario, bool trains, const BatchBounds& bounds,
                                bool saves_attention) {
  const Decoder& model = decoder(scenario.dtype());
  LayerList layers = list_layers(model.layers(), model.loss(), trains);
  layers.saves_attention = saves_attention;
  std::vector<LayerCost>& costs =
      costs_[{static_cast<int>(scenario.dtype()), trains ? 1 : 0, bounds.rows, bounds.tokens,
              bounds.label_tokens, bounds.max_length,
              saves_attention && bounds.max_length >= kLongRow ? 1 : 0}];
  if (costs.empty()) {
    BatchBounds one = bounds;
    one.micro_batches = 1;
    const Batch example = this->example(one, trains);
    costs = profile(layers, example.inputs[0], example.labels[0]);
  }
  PlanRequest request = request_for(layers, costs, static_cast<int>(bounds.micro_batches),
                                    settings_of(scenario, trains, saves_attention));
  request.state_bytes = 0;  // as in the runtime, the machine's figure leaves it out too
  return request;
}

// The default split is lowered until every workload's layers fit. Returns the last requests tried.
std::vector<PlanRequest> Forecaster::settle_split(const Scenario& scenario, Forecast& forecast,
                                                  bool saves_attention) {
  const JobOptions& job = scenario.job;
  forecast.wanted_tokens =
      job.micro_batch_tokens.value_or(std::max(max_length(job), kDefaultMicroBatchTokens));
  forecast.split = {forecast.wanted_tokens, job.micro_batches.value_or(0)};
  while (true) {
    std::vector<PlanRequest> requests;
    std::optional<BatchBounds> worst;
    forecast.surveys.clear();
    forecast.too_large.clear();
    forecast.least_device_memory = 0;
    for (std::size_t i = 0; i < scenario.workloads.size(); ++i) {
      const BatchBounds bounds =
          forecast.surveys.emplace_back(survey(scenario, i, forecast.split)).largest;
      requests.push_back(request(scenario, scenario.workloads[i].trains, bounds, saves_attention));
      try {
        check_layers_fit(requests.back(), forecast.machine);
      } catch (const LayerTooLarge& error) {
        if (error.needed() <= forecast.least_device_memory) continue;
        forecast.too_large = error.what();
        forecast.least_device_memory = error.needed();
        worst = bounds;
      }
    }
    if (!worst || worst->tokens <= worst->max_length || job.micro_batch_tokens || job.micro_batches)
      return requests;
    forecast.split.tokens = std::max(worst->max_length, worst->tokens * 3 / 4);
  }
}

// Saving attention's results takes memory, so it gives way before anything else does. It never
// decides the split, as that would change bits.
Forecast Forecaster::forecast(const Scenario& scenario, Effort effort) {
  Forecast plain = forecast(scenario, effort, false);
  if (plain.surveys.front().largest.max_length < kLongRow || !plain.fits() ||
      !scenario.workloads.front().trains)
    return plain;
  try {
    Forecast saving = forecast(scenario, effort, true);
    if (saving.fits() && saving.split.tokens == plain.split.tokens &&
        saving.schedule.seconds <= plain.schedule.seconds)
      return saving;
  } catch (const InputError&) {  // the user's plan has no room for them
  }
  return plain;
}

Forecast Forecaster::forecast(const Scenario& scenario, Effort effort, bool saves_attention) {
  Forecast result{scenario.hardware.machine};
  result.machine.hosts = scenario.share.hosts();
  HostParts& host = result.host = state(scenario);
  host.program = scenario.hardware.program_bytes;
  const std::size_t spare = spare_host_memory(scenario);
  result.machine.device_memory = device_memory(scenario);
  const std::vector<PlanRequest> requests = settle_split(scenario, result, saves_attention);
  result.request = requests.front();
  if (!result.fits_device()) return result;

  Machine machine = result.machine;
  machine.host_memory = host_budget(spare);
  DeviceUse use;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const PlanRequest& request = requests[i];
    const std::optional<Plan>& given = request.settings.plan;
    const Schedule schedule =
        effort == Effort::full && spare > 0
            ? make_schedule(request, machine)
            : schedule_of(request, machine,
                          given ? checked_plan(request, machine, *given) : finest_plan(request));
    if (i == 0) result.schedule = schedule;
    const HostBytes bytes = host_bytes_of(request, machine, schedule);
    host.gradients += bytes.state;  // what widening them adds
    host.activations = std::max(host.activations, bytes.pool);
    add_visits(use, request, machine, schedule, result.surveys[i].batches);
  }
  result.device = use.fullest;
  for (const auto& [low, high] : use.reaches)
    host.cpu_devices +=
        machine.devices_use_host_memory ? std::min(machine.device_memory, low + high) : 0;
  return result;
}

PlanRequest Forecaster::typical_request(const Scenario& scenario, const Forecast& forecast) {
  const Survey& survey = forecast.surveys.front();
  const double count = real(survey.largest.micro_batches);
  const std::int64_t tokens = std::max<std::int64_t>(1, std::llround(survey.tokens / count));
  const std::int64_t length = std::clamp<std::int64_t>(std::llround(survey.row_length), 1, tokens);
  return request(scenario, scenario.workloads.front().trains,
                 {survey.largest.micro_batches, ceil_div(tokens, length), tokens,
                  std::llround(survey.label_tokens / count), length},
                 forecast.request.settings.saves_attention);
}

std::string lowered_split(const Forecast& forecast) {
  return fmt::format(
      "micro-batches of {} tokens do not fit the device, so this run uses --micro-batch-tokens {}",
      forecast.wanted_tokens, forecast.split.tokens);
}

std::string to_string(const HostParts& parts) {
  return list_parts(parts.total(), {{parts.weights, "weights"},
                                    {parts.gradients, "gradients"},
                                    {parts.optimizer, "optimizer"},
                                    {parts.activations, "activations"},
                                    {parts.cpu_devices, "CPU devices"},
                                    {parts.network, "buckets"},
                                    {parts.program, "program"}});
}

std::string to_string(const DeviceParts& parts) {
  return list_parts(parts.total(), {{parts.weights, "weights"},
                                    {parts.gradients, "gradients"},
                                    {parts.activations, "activations"},
                                    {parts.prefetched, "the next visit's weights"},
                                    {parts.shelf, "kept between visits"}});
}

}  // namespace rondo
