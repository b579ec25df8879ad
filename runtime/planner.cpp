#include "rondo/runtime/planner.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <list>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/runtime/layer_times.h"
#include "rondo/runtime/plan_search.h"
#include "rondo/runtime/study.h"

namespace rondo {
namespace {

// Of each kind of call, the first few are timed, and then one in so many.
constexpr int kTimedAtFirst = 6;
constexpr int kTimedOneIn = 50;
// The caller is never so many training calls ahead of the first update.
constexpr int kCallsUntilTouched = 4;
// One part in so many of the free host memory is left to the rest of the program.
constexpr std::size_t kHostReserveShare = 16;
// AdamW's, until a pipeline's optimizer is known.
constexpr double kAssumedOptimizerBytes = 2 * sizeof(float);

constexpr std::size_t kRememberedCalls = 32;
constexpr std::size_t kRememberedCycles = 32;
constexpr std::size_t kRememberedVariants = 16;
// Changes that are too small to predict again for, and to search again for.
constexpr double kFillTolerance = 0.02;
constexpr double kSecondsTolerance = 0.02;
constexpr double kCountTolerance = 1.25;
constexpr double kLeastGain = 0.015;
constexpr double kGainGrowth = 1.5;

// What the model's state has yet to take from the system.
std::size_t untouched_bytes(const LayerList& layers, const PlanRequest& request) {
  std::unordered_set<const ParameterBlock*> loaded;
  std::size_t bytes = request.state_bytes;
  for (const ListedLayer& listed : layers.layers) {
    for (const Parameter& parameter :
         listed.layer ? listed.layer->parameters() : listed.loss->parameters()) {
      const ParameterState& state = state_of(parameter);
      const ParameterBlock& block = *state.block();
      if (state.has_values && loaded.insert(&block).second)
        bytes -= std::min<std::size_t>(bytes, block.elements() * size_of(block.dtype()));
    }
  }
  return bytes;
}

// One way in which a pipeline is called.
struct Variant {
  std::uint64_t id = 0;
  bool input_needs_gradient = false;
  std::shared_ptr<const MeasuredTimes> times;
  Study study;
  // As of its last call, with no measurements.
  PlanRequest request;
  // Changes with the request's costs.
  int revision = 0;
  int calls = 0;
};

// What a cycle's schedules were made from, for one of its calls.
struct Stamp {
  int revision = -1;
  int times_revision = 0;
  int micro_batches = 0;
  int repeats = 0;
  double fill = 0;
  // The numbers of micro-batches that have been searched for.
  int fewest = 0;
  int most = 0;
};

struct Cycle {
  std::vector<std::uint64_t> ids;
  std::vector<Stamp> stamps;
  std::optional<Choice> choice;
  std::vector<Schedule> schedules;
  std::size_t host_memory = 0;
  // What the last search predicted for its choice.
  double searched_seconds = 0;
  int calls = 0;
  int calls_at_search = 0;
  // What a new choice must gain. It grows with each that measurements bring, so that plans settle
  // even where the times depend on the plan.
  double least_gain = kLeastGain;
};

}  // namespace

class Planner::Client {
 public:
  std::shared_ptr<MeasuredTimes> times = std::make_shared<MeasuredTimes>();
  std::atomic<bool> wants_timings = true;

  // Under the planner's mutex.
  std::list<std::shared_ptr<Variant>> variants;  // the last used comes first
  std::size_t state_bytes = 0;
  std::size_t untouched_bytes = 0;
  int calls_until_touched = 0;
  std::size_t trained_weights = 0;
  std::optional<double> optimizer_bytes_per_weight;
  // What the host's budget allows for the optimizer's state.
  std::size_t optimizer_claim = 0;

  std::size_t optimizer_bytes() const {
    return static_cast<std::size_t>(optimizer_bytes_per_weight.value_or(kAssumedOptimizerBytes) *
                                    static_cast<double>(trained_weights));
  }
};

class Planner::State {
 public:
  State(const Machine& machine, std::function<std::size_t()> free_host_memory)
      : machine_(machine), free_host_memory_(std::move(free_host_memory)) {
    if (!free_host_memory_) free_host_memory_ = [bytes = machine.host_memory] { return bytes; };
  }

  std::shared_ptr<Client> add_client() {
    const std::lock_guard lock(mutex_);
    std::erase_if(clients_, [](const auto& client) { return client.expired(); });
    auto client = std::make_shared<Client>();
    clients_.push_back(client);
    return client;
  }

  Schedule plan(Client& client, const LayerList& layers, const Arguments& arguments,
                const CallSettings& settings, bool will_run) {
    const std::lock_guard lock(mutex_);
    const std::shared_ptr<Variant> variant = studied_variant(client, layers, arguments, settings);
    const double input_bytes = arguments.mean_input_bytes();
    const double largest = variant->study.input_bytes();
    variant->request.micro_batches = static_cast<int>(arguments.inputs.size());
    variant->request.fill = largest > 0 ? std::min(1.0, input_bytes / largest) : 1;

    if (will_run) {
      variant->request.inputs_are_fed = lack_data(arguments.inputs);
      variant->request.labels_are_fed = lack_data(arguments.labels);
      history_.push_back(variant);
      if (history_.size() > kRememberedCalls) history_.pop_front();
      const int call = variant->calls++;
      client.wants_timings = call < kTimedAtFirst || call % kTimedOneIn == 0;
      client.times->announce(settings.kind, input_bytes, client.wants_timings);
      const bool touches = variant->request.state_bytes >= client.state_bytes;
      if (touches && client.calls_until_touched > 0 && --client.calls_until_touched == 0)
        client.untouched_bytes = 0;
    }
    const std::vector<Member> members = cycle_around(variant);
    const auto own = std::find_if(members.begin(), members.end(),
                                  [&](const Member& member) { return member.variant == variant; });
    return schedules_for(members)[own - members.begin()];
  }

  bool has_room_to_save(Client& client, const LayerList& layers, const Arguments& arguments,
                        const CallSettings& settings) {
    const std::lock_guard lock(mutex_);
    const std::shared_ptr<Variant> variant = studied_variant(client, layers, arguments, settings);
    const auto saves = [](const LayerCost& layer) { return layer.saved_bytes > 0; };
    if (std::ranges::none_of(variant->request.layers, saves)) return true;
    PlanRequest request = variant->request;
    request.micro_batches = static_cast<int>(arguments.inputs.size());
    request.state_bytes = 0;  // it is not in the machine's figure either
    const Schedule schedule = schedule_of(
        request, machine_,
        settings.plan ? checked_plan(request, machine_, *settings.plan) : finest_plan(request));
    const bool idles = settings.round_size == 0 &&
                       schedule.round_size < std::min(request.micro_batches, machine_.devices);
    return !idles && host_bytes_of(request, machine_, schedule).total() <= machine_.host_memory;
  }

  bool expect_optimizer(Client& client, double bytes_per_weight) {
    const std::lock_guard lock(mutex_);
    const std::size_t expected = client.optimizer_bytes();
    client.optimizer_bytes_per_weight = bytes_per_weight;
    const std::size_t bytes = client.optimizer_bytes();
    if (bytes == client.optimizer_claim) return false;
    // Memory that was touched when it was last looked at is in `free_`, not `claimed_`.
    const std::size_t claim = std::exchange(client.optimizer_claim, bytes);
    const std::size_t returned = std::min(claimed_, claim);
    claimed_ = claimed_ - returned + bytes;
    free_ += claim - returned;
    set_budget();
    return bytes < expected;
  }

 private:
  struct Member {
    std::shared_ptr<Variant> variant;
    int runs = 0;
    int repeats = 1;
  };

  std::shared_ptr<Variant> studied_variant(Client& client, const LayerList& layers,
                                           const Arguments& arguments,
                                           const CallSettings& settings) {
    std::shared_ptr<Variant> variant = variant_of(client, layers, settings);
    if (variant->request.layers.empty() || !variant->study.covers(layers, arguments)) {
      restudy(*variant, layers, arguments);
      claim_state(client, layers, variant->request);
    }
    return variant;
  }

  std::shared_ptr<Variant> variant_of(Client& client, const LayerList& layers,
                                      const CallSettings& settings) {
    const bool has_loss = layers.layers.back().loss != nullptr;
    const auto measures_alike = [&](const std::shared_ptr<Variant>& other) {
      const PlanRequest& request = other->request;
      return request.settings.kind == settings.kind && request.has_loss == has_loss &&
             request.settings.is_training == settings.is_training &&
             request.settings.saves_attention == settings.saves_attention &&
             other->input_needs_gradient == layers.input_needs_gradient;
    };
    auto& variants = client.variants;
    const auto found = std::find_if(variants.begin(), variants.end(), [&](const auto& other) {
      return measures_alike(other) && other->request.settings == settings;
    });
    if (found != variants.end()) {
      variants.splice(variants.begin(), variants, found);
      return variants.front();
    }
    auto variant =
        std::make_shared<Variant>(Variant{next_id_++, layers.input_needs_gradient, client.times});
    variant->request.settings = settings;
    variant->request.has_loss = has_loss;
    const auto sibling = std::find_if(variants.begin(), variants.end(), measures_alike);
    if (sibling != variants.end()) variant->study = (*sibling)->study;
    variants.push_front(variant);
    if (variants.size() > kRememberedVariants) variants.pop_back();
    return variant;
  }

  // The variant changes only if there is a plan.
  void restudy(Variant& variant, const LayerList& layers, const Arguments& arguments) {
    const CallSettings& settings = variant.request.settings;
    PlanRequest request;
    variant.study =
        variant.study.extended(layers, arguments, [&](const std::vector<LayerCost>& costs) {
          request = request_for(layers, costs, 1, settings);
          check_layers_fit(request, machine_);
          if (settings.plan) checked_plan(request, machine_, *settings.plan);
        });
    // Its old plans would no longer be whole.
    if (request.first_trained != variant.request.first_trained) variant.id = next_id_++;
    if (request.layers != variant.request.layers) ++variant.revision;
    variant.request = std::move(request);
  }

  // Free memory is looked at only when a model announces more state. Later, part of that state has
  // been touched, and there is no telling how much.
  void claim_state(Client& client, const LayerList& layers, const PlanRequest& request) {
    if (has_budget_ && request.state_bytes <= client.state_bytes) return;
    client.untouched_bytes = untouched_bytes(layers, request);
    client.state_bytes = request.state_bytes;
    client.calls_until_touched = kCallsUntilTouched;
    client.trained_weights = 0;
    for (const LayerCost& layer : request.layers)
      client.trained_weights += layer.updated_parameters;
    client.optimizer_claim = client.optimizer_bytes();
    free_ = free_host_memory_();
    claimed_ = 0;
    for (const std::weak_ptr<Client>& weak : clients_) {
      const auto other = weak.lock();
      if (!other) continue;
      if (other->calls_until_touched > 0) {
        claimed_ += other->untouched_bytes + other->optimizer_claim;
      } else if (!other->optimizer_bytes_per_weight) {
        other->optimizer_claim = 0;  // should it yet meet its optimizer, all of that is new
      }
    }
    set_budget();
    has_budget_ = true;
  }

  void set_budget() { machine_.host_memory = host_budget(free_ - std::min(free_, claimed_)); }

  // The calls that have lately taken turns with this one, those that feed others first. Each has
  // come up twice, with others in between.
  std::vector<Member> cycle_around(const std::shared_ptr<Variant>& variant) const {
    std::vector<Member> members;
    for (std::size_t end = 0, begin = 0; begin < history_.size(); begin = end) {
      const std::shared_ptr<Variant> called = history_[begin].lock();
      while (end < history_.size() && history_[end].lock() == called) ++end;
      if (!called) continue;
      auto member = std::find_if(members.begin(), members.end(),
                                 [&](const Member& other) { return other.variant == called; });
      if (member == members.end()) member = members.insert(member, {called});
      ++member->runs;
      if (end < history_.size()) member->repeats = static_cast<int>(end - begin);
    }
    std::erase_if(members, [](const Member& member) { return member.runs < 2; });
    const auto is_own = [&](const Member& member) { return member.variant == variant; };
    if (members.size() < 2 || std::none_of(members.begin(), members.end(), is_own))
      return {{variant}};
    std::sort(members.begin(), members.end(), [](const Member& a, const Member& b) {
      const auto place = [](const Variant& call) {
        return std::pair(call.request.settings.kind == CallKind::training, call.id);
      };
      return place(*a.variant) < place(*b.variant);
    });
    return members;
  }

  Cycle& cycle_of(const std::vector<Member>& members) {
    std::vector<std::uint64_t> ids;
    ids.reserve(members.size());
    for (const Member& member : members) ids.push_back(member.variant->id);
    const auto found = std::find_if(cycles_.begin(), cycles_.end(),
                                    [&](const Cycle& cycle) { return cycle.ids == ids; });
    if (found != cycles_.end()) {
      cycles_.splice(cycles_.begin(), cycles_, found);
    } else {
      cycles_.push_front({std::move(ids), std::vector<Stamp>(members.size())});
      if (cycles_.size() > kRememberedCycles) cycles_.pop_back();
    }
    return cycles_.front();
  }

  const std::vector<Schedule>& schedules_for(const std::vector<Member>& members) {
    Cycle& cycle = cycle_of(members);
    ++cycle.calls;
    std::vector<Stamp> stamps = cycle.stamps;
    bool searches = cycle.host_memory != machine_.host_memory;
    bool is_measured_anew = false;
    bool is_resized = false;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const Variant& variant = *members[i].variant;
      const Stamp& old = cycle.stamps[i];
      const int count = variant.request.micro_batches;
      Stamp& stamp = stamps[i] = {variant.revision,
                                  variant.times->revision(),
                                  count,
                                  members[i].repeats,
                                  variant.request.fill,
                                  old.fewest,
                                  old.most};
      if (stamp.revision != old.revision || count * kCountTolerance < old.fewest ||
          count > old.most * kCountTolerance) {
        searches = true;
        stamp.fewest = old.most == 0 ? count : std::min(old.fewest, count);
        stamp.most = std::max(old.most, count);
      }
      is_measured_anew |= stamp.times_revision != old.times_revision;
      is_resized |= count != old.micro_batches || stamp.repeats != old.repeats ||
                    std::abs(stamp.fill - old.fill) > kFillTolerance * old.fill;
    }
    if (!searches && !is_measured_anew && !is_resized) return cycle.schedules;

    Machine machine = machine_;
    std::vector<PlanRequest> requests;
    for (const Member& member : members) {
      const Variant& variant = *member.variant;
      PlanRequest& request = requests.emplace_back(variant.request);
      request.repeats = member.repeats;
      request.state_bytes = 0;  // it is not in the machine's figure either
      variant.times->correct(request, machine_, variant.study.input_bytes());
      variant.times->correct(machine);
    }
    if (!searches) cycle.schedules = schedules_of(requests, machine, *cycle.choice);
    // A traced run has new times at every call.
    const bool is_due = cycle.calls <= 2 * kTimedAtFirst * static_cast<int>(members.size()) ||
                        cycle.calls - cycle.calls_at_search >= kTimedOneIn / 2;
    if (searches || (is_measured_anew && is_due &&
                     std::abs(cycle.schedules.front().seconds - cycle.searched_seconds) >
                         kSecondsTolerance * cycle.searched_seconds)) {
      Choice choice = choose(requests, machine, cycle.choice, cycle.least_gain);
      if (!searches && choice != cycle.choice) cycle.least_gain *= kGainGrowth;
      cycle.choice = std::move(choice);
      cycle.schedules = schedules_of(requests, machine, *cycle.choice);
      cycle.searched_seconds = cycle.schedules.front().seconds;
      cycle.calls_at_search = cycle.calls;
    }
    // The calls of a cycle are in flight together.
    std::size_t pool = 0;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const bool is_held = requests[i].settings.kind == CallKind::joined;
      pool += cycle.schedules[i].host_bytes * (is_held ? requests[i].repeats : 1);
    }
    for (Schedule& schedule : cycle.schedules) schedule.host_bytes = pool;
    cycle.stamps = std::move(stamps);
    cycle.host_memory = machine_.host_memory;
    return cycle.schedules;
  }

  std::mutex mutex_;
  // Its host memory is what the models' state leaves.
  Machine machine_;
  std::function<std::size_t()> free_host_memory_;
  bool has_budget_ = false;
  // What was free at the last look, and what the models' state had yet to take. That may be more.
  std::size_t free_ = 0;
  std::size_t claimed_ = 0;
  std::vector<std::weak_ptr<Client>> clients_;
  std::deque<std::weak_ptr<Variant>> history_;
  std::list<Cycle> cycles_;  // the last used comes first
  std::uint64_t next_id_ = 0;
};

PlanRequest request_for(const LayerList& layers, std::vector<LayerCost> costs, int micro_batches,
                        const CallSettings& settings) {
  PlanRequest request{std::move(costs),     layers.host_layers,
                      layers.first_trained, layers.layers.back().loss != nullptr,
                      micro_batches,        settings};
  std::unordered_set<const ParameterBlock*> seen;
  for (int layer = 0; layer < layers.size(); ++layer) {
    LayerCost& cost = request.layers[layer];
    cost.trained_bytes = cost.shared_gradient_bytes = cost.updated_parameters = 0;
    for (const BlockUse& use : layers[layer].blocks) {
      const auto elements = static_cast<std::size_t>(use.block->elements());
      const DType dtype = use.block->dtype();
      const std::size_t bytes = elements * size_of(dtype);
      const std::size_t fp32_bytes = elements * sizeof(float);
      const bool is_first = seen.insert(use.block.get()).second;
      if (is_first) request.state_bytes += bytes;
      if (!use.needs_gradient) continue;
      cost.trained_bytes += bytes;
      if (!use.writes_gradient && layer >= layers.host_layers)
        cost.shared_gradient_bytes += fp32_bytes;
      if (!is_first) continue;
      cost.updated_parameters += elements;
      // The gradient, what makes the weights fp32 masters, and async's third array.
      const std::size_t master = use.block->owned().size() * (dtype == DType::bf16   ? 2
                                                              : dtype == DType::fp16 ? 4
                                                                                     : 0);
      request.state_bytes += bytes + master + (settings.update == UpdateMode::async ? bytes : 0);
      request.widening_bytes += fp32_bytes - bytes;
    }
    cost.trained_bytes = std::min(cost.trained_bytes, cost.weight_bytes);
  }
  return request;
}

Machine typical_machine(DeviceKind kind, int devices, std::size_t device_memory, int threads) {
  Machine machine{.devices = devices, .device_memory = device_memory};
  const double cores = std::max(1, threads);
  machine.host_memory_rate = std::min(machine.host_memory_rate, 15e9 * cores);
  if (kind != DeviceKind::cpu) return machine;
  machine.devices_use_host_memory = true;
  machine.flop_rate = 60e9 * cores / devices;
  machine.device_memory_rate = machine.host_memory_rate / devices;
  machine.upload_rate = machine.download_rate = 8e9;
  machine.pass_seconds = 20e-6;
  return machine;
}

std::size_t host_budget(std::size_t free) { return free - free / kHostReserveShare; }

Planner::Planner(const Machine& machine, std::function<std::size_t()> free_host_memory)
    : state_(std::make_unique<State>(machine, std::move(free_host_memory))) {}

Planner::~Planner() = default;

std::shared_ptr<Planner::Client> Planner::add_client() { return state_->add_client(); }

Schedule Planner::plan(Client& client, const LayerList& layers, std::span<const Value> inputs,
                       std::span<const Value> labels, const CallSettings& settings, bool will_run) {
  RONDO_CHECK(!inputs.empty(), "a call needs at least one micro-batch");
  RONDO_CHECK(settings.round_size >= 0, "a round cannot have {} micro-batches",
              settings.round_size);
  return state_->plan(client, layers, {inputs, labels}, settings, will_run);
}

bool Planner::has_room_to_save(Client& client, const LayerList& layers,
                               std::span<const Value> inputs, std::span<const Value> labels,
                               const CallSettings& settings) {
  return state_->has_room_to_save(client, layers, {inputs, labels}, settings);
}

bool Planner::expect_optimizer(Client& client, double bytes_per_weight) {
  return state_->expect_optimizer(client, bytes_per_weight);
}

bool Planner::wants_timings(const Client& client) const { return client.wants_timings; }

void Planner::observe(Client& client, CallKind kind, std::span<const Timing> timings) {
  client.times->add(kind, timings);
}

}  // namespace rondo
