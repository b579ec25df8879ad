// A visit's micro-batches all take the same time, so when each one ends is a convex function of its
// index, and the first and the last say all that the next visit needs. A step therefore costs as
// much to simulate with a thousand micro-batches as with two. Rounds settle into a cycle, so most
// of a long call's are skipped.

#include "rondo/runtime/simulation.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "rondo/core/numeric.h"
#include "rondo/runtime/call_model.h"
#include "rondo/runtime/layer_times.h"

namespace rondo {
namespace {

// A controller is so many micro-batches ahead of its device.
constexpr double kLead = 2;
// Kernels are at most so many results ahead of their downloads.
constexpr double kSendsAhead = 2;
// At least so many rounds run to reach a steady pace, and as many again to measure it.
constexpr int kSettlingRounds = 12;

double real(std::size_t bytes) { return static_cast<double>(bytes); }

// When a stage's first and last micro-batch are where the next stage can take them.
struct Flow {
  double first = 0;
  double last = 0;
};

Flow later(const Flow& a, const Flow& b) {
  return {std::max(a.first, b.first), std::max(a.last, b.last)};
}

struct DeviceState {
  double compute_free = 0;
  double up_free = 0;
  double down_free = 0;
  // When its controller has queued all of the last visit.
  double controller_free = 0;
  std::size_t visit_bytes = 0;
  StageLoad* load = nullptr;
  std::size_t shelved_bytes = 0;
  // For each layer of the cycle: whether its frozen and its trained weights are on the shelf.
  std::vector<std::array<bool, 2>> shelved;
};

// One round of one call, as it goes from visit to visit.
struct Round {
  int call = 0;
  int index = 0;
  int micro_batches = 0;
  bool adds_to_sums = false;
  double queued = 0;
  // When the visit before had queued its first micro-batch.
  double issued = 0;
  Flow flow;
  double end = 0;
};

class Simulation {
 public:
  Simulation(std::span<const PlanRequest> cycle, const Machine& machine,
             std::span<const Schedule> schedules)
      : machine_(machine), devices_(machine.devices) {
    std::size_t layers = 0;
    for (std::size_t call = 0; call < cycle.size(); ++call) {
      models_.push_back(model_of(cycle[call], schedules[call], machine));
      models_.back().offset = layers;
      layers += cycle[call].layers.size();
    }
    for (DeviceState& device : devices_) device.shelved.resize(layers);
    weights_ready_.resize(layers);
  }

  SimulatedStep run(int drawn_steps) {
    skips_rounds_ = drawn_steps == 0;
    int turns = 0;
    int rounds = 0;
    for (const CallModel& model : models_) {
      turns += model.turns * model.rounds * model.request->repeats;
      rounds += model.rounds;
    }
    // After so many steps, the same visits are on the same devices again.
    const int period = machine_.devices / std::gcd(turns, machine_.devices);
    const bool fills_shelves = models_.front().schedule->shelf_weight_bytes > 0;
    const bool is_long = rounds >= machine_.devices && rounds > 4;
    const int warm_up = is_long ? 2 : std::max(4, fills_shelves ? period + 1 : 0);
    const int measured = is_long ? 1 : std::lcm(period, 2);

    for (int step = 0; step < warm_up; ++step) run_step();
    const double start = finished_;
    result_ = {.work = result_.work};
    for (step_ = 0; step_ < measured; ++step_) {
      draws_ = step_ < drawn_steps;
      run_step();
    }
    SimulatedStep result = result_;
    result.seconds = (finished_ - start) / measured;
    for (double* total : {&result.busy_share, &result.uploaded_bytes, &result.downloaded_bytes,
                          &result.update_seconds}) {
      *total /= measured;
    }
    for (; step_ < drawn_steps; ++step_) run_step();
    result.visits = std::move(result_.visits);
    result.updates = std::move(result_.updates);
    share_host_memory(result);
    result.busy_share /= result.seconds * machine_.devices;
    return result;
  }

 private:
  bool has_later_backward(int call) const {
    return models_[call].later_stages < models_[call].loads.size();
  }

  void run_step() {
    const int calls = static_cast<int>(models_.size());
    // Once a call has joined a graph, updates wait for its backward call.
    bool defers_updates = false;
    Flow results;
    for (int call = 0; call < calls; ++call) {
      const PlanRequest& request = *models_[call].request;
      const Flow inputs = request.inputs_are_fed ? results : Flow{};
      const Flow labels = request.labels_are_fed ? results : Flow{};
      const bool accumulates = request.settings.accumulates;
      defers_updates |= has_later_backward(call);
      for (int repeat = 1; repeat <= request.repeats; ++repeat) {
        const bool is_last = repeat == request.repeats;
        results = run_call(call, 0, models_[call].later_stages, inputs, labels,
                           accumulates && (repeat > 1 || is_last));
        if (!defers_updates && (is_last || !accumulates)) update(call);
      }
    }
    // A call that was fed passes its gradients back. The caller's own ops need all outputs first.
    const Flow from_caller{finished_, finished_};
    for (int call = calls - 1; call >= 0; --call) {
      if (!has_later_backward(call)) continue;
      const CallModel& model = models_[call];
      const bool feeds_next = call + 1 < calls && models_[call + 1].request->inputs_are_fed;
      const Flow gradients = feeds_next ? results : from_caller;
      for (int repeat = 0; repeat < model.request->repeats; ++repeat)
        results = run_call(call, model.later_stages, model.loads.size(), gradients, {}, repeat > 0);
    }
    bool was_deferred = false;
    for (int call = 0; call < calls; ++call) {
      was_deferred |= has_later_backward(call);
      if (was_deferred) update(call);
    }
  }

  // The clocks and totals that a round advances, each with its present value.
  std::vector<std::pair<double*, double>> progress(CallModel& model) {
    std::vector<std::pair<double*, double>> values;
    const auto add = [&](auto&... value) { (values.emplace_back(&value, value), ...); };
    add(host_free_[0], host_free_[1], result_.busy_share, result_.uploaded_bytes,
        result_.downloaded_bytes);
    for (DeviceState& device : devices_)
      add(device.compute_free, device.up_free, device.down_free, device.controller_free);
    for (LayerModel& layer : model.layers) add(layer.sums_landed);
    return values;
  }

  // The stages [from, to) for every round. Returns when the last one's results are on the host.
  Flow run_call(int call, std::size_t from, std::size_t to, Flow inputs, Flow labels,
                bool adds_to_sums) {
    CallModel& model = models_[call];
    const int count = model.request->micro_batches;
    const int size = model.schedule->round_size;
    // The caller queues a call once that pipeline's call before the last has ended.
    const double queued = caller_ = std::max(caller_, model.ends[0]);
    const auto part_of = [&](const Flow& all, int first, int length) {
      const double pace = count > 1 ? (all.last - all.first) / (count - 1) : 0;
      return Flow{all.first + first * pace, all.first + (first + length - 1) * pace};
    };
    Flow outputs;
    double end = 0;
    std::array<double, 2> round_ends = {};
    // Its visits are on the same devices again after a whole number of laps. The last round is
    // unlike the others, and a call that is fed may go at first at its own pace and then at
    // another's.
    const int period = machine_.devices / std::gcd(model.turns, machine_.devices);
    const int lap = static_cast<int>(ceil_div(kSettlingRounds, period)) * period;
    const bool is_fed = inputs.last > inputs.first || labels.last > labels.first;
    const int skipped_laps = skips_rounds_ && !is_fed ? (model.rounds - 1) / lap - 2 : 0;
    std::vector<std::pair<double*, double>> lap_start;
    for (int index = 0; index < model.rounds; ++index) {
      if (skipped_laps > 0 && index == lap) {
        lap_start = progress(model);
        for (double* time : {&end, &round_ends.front(), &round_ends.back()})
          lap_start.emplace_back(time, *time);
      } else if (skipped_laps > 0 && index == 2 * lap) {
        for (const auto& [now, before] : lap_start) *now += skipped_laps * (*now - before);
        index += skipped_laps * lap;
      }
      const int length = std::min(size, count - index * size);

      // The host begins a round only once the one before the last is queued.
      const double opened = model.request->host_layers > 0 ? round_ends[0] : 0;
      Round round{call, index, length, adds_to_sums || index > 0, queued};
      round.flow = later(part_of(inputs, index * size, length), {std::max(queued, opened), queued});
      round.issued = round.flow.first;
      for (std::size_t stage = from; stage < to; ++stage) {
        if (model.schedule->stages[stage].end == model.request->size())
          round.flow = later(round.flow, part_of(labels, index * size, length));
        model.schedule->stages[stage].on_host ? visit_host(model, stage, round)
                                              : visit_device(model, stage, round);
      }
      outputs = {index == 0 ? round.flow.first : outputs.first, round.flow.last};
      end = std::max(end, round.end);
      round_ends = {round_ends[1], round.flow.last};
    }
    const bool has_gradients = model.schedule->stages[to - 1].kind != StageKind::forward;
    finished_ = std::max(finished_, end) + (has_gradients ? model.combine_seconds : 0);
    if (has_gradients) model.gradients_ended = finished_;
    model.ends = {model.ends[1], finished_};
    return outputs;
  }

  void update(int call) {
    CallModel& model = models_[call];
    if (model.request->first_trained == model.request->size()) return;
    const auto send_across = [&](std::size_t layer, double ready) {
      if (machine_.hosts == 1) return ready;
      const double bytes = real(model.request->layers[layer].trained_bytes);
      return network_free_ = std::max(network_free_, ready) +
                             (bytes - bytes / machine_.hosts) / machine_.network_rate;
    };
    for (std::size_t layer = model.layers.size(); layer-- > 0;) {
      const bool is_on_host = static_cast<int>(layer) < model.request->host_layers;
      send_across(layer, is_on_host ? finished_ : model.layers[layer].sums_landed);
    }
    const double begin = update_free_ = std::max({update_free_, finished_, network_free_});
    for (std::size_t layer = 0; layer < model.layers.size(); ++layer) {
      LayerModel& state = model.layers[layer];
      update_free_ += model.seconds[layer].update / machine_.hosts;
      state.updated_before = state.updated;
      if (model.request->layers[layer].trained_bytes > 0)
        state.updated = send_across(layer, update_free_);
    }
    result_.update_seconds += update_free_ - begin;
    if (draws_) result_.updates.push_back({step_, call, begin, update_free_});
  }

  static double updated(const CallModel& model, int layer) {
    const LayerModel& state = model.layers[layer];
    return model.request->settings.update == UpdateMode::async ? state.updated_before
                                                               : state.updated;
  }

  void visit_host(const CallModel& model, std::size_t index, Round& round) {
    const Stage& stage = model.schedule->stages[index];
    const double each = model.loads[index].compute;
    double& free = host_free_[stage.kind == StageKind::backward ? 1 : 0];
    double begin = std::max(free, round.flow.first);
    for (int layer = stage.begin; layer < stage.end; ++layer)
      begin = std::max(begin, updated(model, layer));
    free = std::max(begin + round.micro_batches * each, round.flow.last + each);
    round.flow = {begin + each, free};
    round.issued = round.flow.first;
    round.end = std::max(round.end, free);
    if (draws_) result_.visits.push_back({step_, round.call, round.index, stage, -1, begin, free});
  }

  // The bytes of the layer's weights that must go up. Puts on the shelf, and takes off it, what the
  // runtime would.
  std::size_t missing_weights(const CallModel& model, const Stage& stage, int layer,
                              const Round& round, DeviceState& device) const {
    const LayerCost& cost = model.request->layers[layer];
    const std::size_t room = model.schedule->shelf_weight_bytes;
    if (room == 0) return cost.weight_bytes;
    const LayerModel& state = model.layers[layer];
    const bool meets_backward = stage.kind == StageKind::forward && state.backward_turn >= 0 &&
                                model.request->settings.kind == CallKind::training &&
                                (state.backward_turn - state.forward_turn) % machine_.devices == 0;
    const bool meets_next_round =
        round.index + 1 < model.rounds && model.turns % machine_.devices == 0;
    const std::array<std::size_t, 2> sizes = {cost.weight_bytes - cost.trained_bytes,
                                              cost.trained_bytes};
    std::size_t missing = 0;
    for (std::size_t part = 0; part < sizes.size(); ++part) {
      bool& is_shelved = device.shelved[model.offset + layer][part];
      if (is_shelved) {
        device.shelved_bytes -= sizes[part];
      } else {
        missing += sizes[part];
      }
      is_shelved = (part == 0 || meets_backward || meets_next_round) &&
                   device.shelved_bytes + sizes[part] <= room;
      if (is_shelved) device.shelved_bytes += sizes[part];
    }
    return missing;
  }

  // The first micro-batch, which waits for each layer's weights and sums. Returns its start and
  // end, and leaves the uplink at the end of those uploads.
  Flow run_first(const CallModel& model, std::size_t index, Round& round, DeviceState& device) {
    const Stage& stage = model.schedule->stages[index];
    const StageLoad& load = model.loads[index];
    const std::size_t capacity = machine_.device_memory - model.schedule->shelf_bytes;
    const std::size_t room = capacity - std::min(capacity, device.visit_bytes);
    const std::size_t lingering = device.load == nullptr ? 0 : device.load->lingering_bytes;
    const double memory_free = lingering + stage.device_bytes > capacity
                                   ? std::max(device.compute_free, device.down_free)
                                   : device.compute_free;
    const double asked = std::max({round.issued, round.queued, device.controller_free});
    const double upload = load.up_bytes / machine_.upload_rate + machine_.pass_seconds;
    const double arrival = std::max(round.flow.first, asked) + upload;
    const auto send_up = [&](std::size_t bytes, double not_before) {
      result_.uploaded_bytes += real(bytes);
      return device.up_free =
                 std::max(device.up_free, not_before) + real(bytes) / machine_.upload_rate;
    };
    const int count = stage.end - stage.begin;
    const auto layer_at = [&](int i) {
      return stage.kind == StageKind::backward ? stage.end - 1 - i : stage.begin + i;
    };

    // The visit before prefetches what has room, and is updated and queued in time.
    int prefetched = 0;
    std::size_t held = 0;
    const double uploaded_before = result_.uploaded_bytes;
    for (; prefetched < count && round.queued <= device.controller_free; ++prefetched) {
      const int layer = layer_at(prefetched);
      const std::size_t bytes = model.request->layers[layer].weight_bytes;
      if (held + bytes > room || updated(model, layer) > device.controller_free) break;
      held += bytes;
      weights_ready_[prefetched] = send_up(missing_weights(model, stage, layer, round, device),
                                           std::max(round.queued, updated(model, layer)));
    }
    if (device.load != nullptr)
      device.load->prefetched_bytes = result_.uploaded_bytes - uploaded_before;
    device.up_free += load.up_bytes / machine_.upload_rate;

    round.issued = asked;
    Flow first{0, std::max(arrival, memory_free)};
    double layers_seconds = 0;
    for (int i = 0; i < count; ++i) {
      const int layer = layer_at(i);
      const LayerCost& cost = model.request->layers[layer];
      if (i >= prefetched) {
        held += cost.weight_bytes;
        round.issued = std::max(round.issued, updated(model, layer));
        const std::size_t bytes = missing_weights(model, stage, layer, round, device);
        weights_ready_[i] =
            bytes == 0 ? round.issued
                       : send_up(bytes, std::max(round.issued, held > room ? memory_free : 0));
      }
      first.last = std::max(first.last, weights_ready_[i]);
      if (round.adds_to_sums && stage.kind != StageKind::forward && cost.gradient_bytes > 0) {
        const bool has_room = stage.device_bytes <= room;
        const double not_before =
            std::max({round.issued, model.layers[layer].sums_landed, has_room ? 0 : memory_free});
        first.last = std::max(first.last, send_up(cost.gradient_bytes, not_before));
      }
      if (i == 0) first.first = first.last;
      const LayerTimes& seconds = model.seconds[layer];
      const double pass = stage.kind == StageKind::backward ? seconds.recompute + seconds.backward
                                                            : seconds.forward;
      first.last += pass;
      layers_seconds += pass;
    }
    first.last += load.compute - layers_seconds;  // a fused stage's backward passes
    device.up_free = std::max(device.up_free, arrival);
    return first;
  }

  // The last micro-batch's downloads: each layer's gradient as it is finished, and the stage's
  // result before the last of those. Returns when that result is down.
  double send_last(CallModel& model, std::size_t index, const Round& round, DeviceState& device) {
    const Stage& stage = model.schedule->stages[index];
    const StageLoad& load = model.loads[index];
    const PlanRequest& request = *model.request;
    const auto send_down = [&](double bytes, double not_before) {
      return device.down_free =
                 std::max(device.down_free, not_before) + bytes / machine_.download_rate;
    };
    if (stage.kind == StageKind::forward) {
      send_down(std::max(0.0, load.down_bytes - load.handed_bytes),
                device.compute_free - load.compute);
      return send_down(std::min(load.down_bytes, load.handed_bytes), device.compute_free);
    }
    const auto pass_seconds = [&](int layer) {
      const LayerTimes& seconds = model.seconds[layer];
      return seconds.backward + (stage.kind == StageKind::backward ? seconds.recompute : 0);
    };
    double now = device.compute_free;
    for (int layer = stage.begin; layer < stage.end; ++layer) now -= pass_seconds(layer);
    const bool is_final = round.index + 1 == model.rounds && !request.settings.accumulates;
    double result = 0;
    for (int layer = stage.end - 1; layer >= stage.begin; --layer) {
      const LayerCost& cost = request.layers[layer];
      now += pass_seconds(layer);
      if (layer == stage.begin) result = send_down(load.down_bytes, now);
      if (cost.trained_bytes == 0) continue;
      const bool is_rounded = is_final && cost.shared_gradient_bytes == 0;
      const double bytes = real(is_rounded ? cost.trained_bytes : cost.gradient_bytes);
      result_.downloaded_bytes += bytes;
      // The controller waits until the call before has let go of the gradient's array.
      const double delay = std::max(0.0, model.gradients_ended - now);
      device.compute_free += delay;
      now += delay;
      model.layers[layer].sums_landed = send_down(bytes, now);
    }
    return result;
  }

  void visit_device(CallModel& model, std::size_t index, Round& round) {
    const Stage& stage = model.schedule->stages[index];
    const StageLoad& load = model.loads[index];
    if (!stage.same_device) device_ = device_ + 1 == machine_.devices ? 0 : device_ + 1;
    DeviceState& device = devices_[device_];
    const double up = load.up_bytes / machine_.upload_rate;
    const double down = load.down_bytes / machine_.download_rate;
    // Prefetched weights take up to half of the link.
    const double share = load.prefetched_bytes / machine_.upload_rate / round.micro_batches;
    const double shared_up = up + std::min(up, share);
    const double pace = std::max({load.compute, shared_up, down});
    const int rest = round.micro_batches - 1;

    // Results wait behind the gradients of the visit before, and soon kernels wait for their
    // memory.
    const double unhindered = down > 0
                                  ? kSendsAhead * std::min(1.0, load.widest_send / load.down_bytes)
                                  : round.micro_batches;
    Flow first = run_first(model, index, round, device);
    if (unhindered < 1)
      first.last =
          std::max(first.last, device.down_free + (1 - unhindered) * std::max(load.compute, down));
    device.up_free += rest * up;
    double end = first.last;
    double first_down = 0;
    if (rest > 0) {
      end = std::max({first.last + rest * pace, device.up_free + load.compute,
                      round.flow.last + shared_up + machine_.pass_seconds + load.compute});
      if (unhindered < round.micro_batches)
        end = std::max(end, device.down_free + (round.micro_batches - unhindered) * pace);
      first_down = std::max(first.last + std::min(down, load.handed_bytes / machine_.download_rate),
                            std::max(first.first, device.down_free) + down);
      device.down_free = first_down + (rest - 1) * down;
    }
    device.compute_free = end;
    const double last_down = send_last(model, index, round, device);
    end = device.compute_free;
    round.flow = load.hands_over_on_device ? Flow{first.last, end}
                                           : Flow{rest > 0 ? first_down : last_down, last_down};
    round.end = std::max({round.end, end, device.down_free});
    device.controller_free = std::max(round.issued, end - kLead * pace);
    device.visit_bytes = stage.device_bytes;
    device.load = &model.loads[index];

    result_.busy_share += round.micro_batches * load.compute;
    result_.uploaded_bytes += round.micro_batches * load.up_bytes;
    result_.downloaded_bytes += round.micro_batches * load.down_bytes;
    result_.work += stage.end - stage.begin + 2;
    if (draws_)
      result_.visits.push_back({step_, round.call, round.index, stage, device_, first.first, end});
  }

  // Where the links and the optimizer together ask more of the host's memory than it gives, all of
  // the step slows down alike. Also moves the drawing to time 0.
  void share_host_memory(SimulatedStep& step) const {
    double bytes = step.uploaded_bytes + step.downloaded_bytes;
    for (const CallModel& model : models_) {
      for (const LayerCost& layer : model.request->layers)
        bytes += kUpdateBytesPerParameter * real(layer.updated_parameters) / machine_.hosts;
    }
    const bool is_measured = !models_.front().request->corrections.empty();
    const double stretch =
        is_measured ? 1 : std::max(1.0, bytes / machine_.host_memory_rate / step.seconds);
    step.seconds *= stretch;
    const auto first = std::find_if(step.visits.begin(), step.visits.end(),
                                    [](const SimulatedVisit& visit) { return visit.device >= 0; });
    const double origin = first == step.visits.end() ? 0 : first->begin;
    const auto move = [&](auto& spans) {
      for (auto& span : spans) {
        span.begin = (span.begin - origin) * stretch;
        span.end = (span.end - origin) * stretch;
      }
    };
    move(step.visits);
    move(step.updates);
  }

  const Machine& machine_;
  std::vector<CallModel> models_;
  std::vector<DeviceState> devices_;
  int device_ = -1;
  // Of the host's forward and backward stages.
  std::array<double, 2> host_free_ = {};
  double update_free_ = 0;
  double network_free_ = 0;
  double caller_ = 0;
  // When the last call ended. Calls end in order.
  double finished_ = 0;
  std::vector<double> weights_ready_;
  int step_ = 0;
  bool draws_ = false;
  bool skips_rounds_ = false;
  SimulatedStep result_;
};

}  // namespace

SimulatedStep simulate(std::span<const PlanRequest> cycle, const Machine& machine,
                       std::span<const Schedule> schedules, int drawn_steps) {
  return Simulation(cycle, machine, schedules).run(drawn_steps);
}

}  // namespace rondo
