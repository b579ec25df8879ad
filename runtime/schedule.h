#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/error.h"
#include "rondo/runtime/plan.h"

// Planning is pure functions on plain data. This file says what a plan takes in memory,
// simulation.h what it takes in time, and plan_search.h finds the best. The loss counts as the last
// layer.

namespace rondo {

/// What one layer takes, for the largest micro-batch.
struct LayerCost {
  std::size_t weight_bytes = 0;
  std::size_t gradient_bytes = 0;
  std::size_t input_bytes = 0;
  std::size_t label_bytes = 0;
  std::size_t output_bytes = 0;
  /// The peak of a forward pass that records nothing, beyond its input.
  std::size_t forward_bytes = 0;
  /// What a recorded forward pass leaves for backward, its output included.
  std::size_t kept_bytes = 0;
  /// The peak of a recorded forward pass and its backward pass.
  std::size_t backward_bytes = 0;
  std::size_t largest_block = 0;
  /// What a forward pass sends to the host beside its output, for its recomputation.
  std::size_t saved_bytes = 0;
  /// Held like weights, with up to three more copies during a pass.
  std::size_t buffer_bytes = 0;

  double forward_flops = 0;
  /// Of a recomputed forward pass and its backward pass.
  double backward_flops = 0;
  /// Of a kept forward pass and its backward pass.
  double fused_flops = 0;
  /// The parts of those three that fp16 accumulation applies to.
  double forward_fp16_flops = 0;
  double backward_fp16_flops = 0;
  double fused_fp16_flops = 0;

  // The rest do not depend on the micro-batch, and `request_for` fills them.

  /// The part of `weight_bytes` that has a gradient.
  std::size_t trained_bytes = 0;
  /// The fp32 gradients of blocks that a later layer uses too. The host adds them.
  std::size_t shared_gradient_bytes = 0;
  /// The trained parameters that no earlier layer uses.
  std::size_t updated_parameters = 0;

  /// Raises each figure of a pass to the other's.
  void cover(const LayerCost& other);
  friend bool operator==(const LayerCost&, const LayerCost&) = default;
};

/// What plans are made for. Rates are per second, and what is sustained, not a data sheet's peak.
/// The defaults are a consumer GPU on PCIe 4.
struct Machine {
  int devices = 1;
  std::size_t device_memory = 0;
  /// For the models' state, the pool and, with `devices_use_host_memory`, the arenas.
  std::size_t host_memory = std::numeric_limits<std::size_t>::max();
  bool devices_use_host_memory = false;

  double flop_rate = 120e12;
  double device_memory_rate = 800e9;
  /// Of each device's link.
  double upload_rate = 22e9;
  double download_rate = 22e9;
  /// Shared by all links and the optimizer.
  double host_memory_rate = 60e9;
  /// What a layer's pass, or a hand-over between visits, takes beyond its work.
  double pass_seconds = 50e-6;
  /// What fp16 accumulation multiplies `flop_rate` by, where it applies. 1 if it is off.
  double fp16_speedup = 1;
  /// So many like it share the update, each with a link of that rate each way.
  int hosts = 1;
  double network_rate = 10e9;
};

enum class CallKind {
  /// Forward stages only.
  inference,
  /// Forward stages, one fused stage, backward stages.
  training,
  /// No loss and no fused stage: the forward stages now, and the backward stages in a later call.
  joined,
};

/// Spare device memory: one block at the low end of each arena, for weights that will be used again
/// and for what one visit hands to the next.
struct ShelfSize {
  std::size_t bytes = 0;
  /// How much of it weights may take.
  std::size_t weight_bytes = 0;

  friend bool operator==(const ShelfSize&, const ShelfSize&) = default;
};

struct CallSettings {
  CallKind kind = CallKind::training;
  UpdateMode update = UpdateMode::exact;
  BackwardHolds backward_holds = BackwardHolds::stage;
  /// The user's: validated, and never changed.
  std::optional<Plan> plan;
  /// 0 means as large as host memory allows.
  int round_size = 0;
  /// In training, the loss's input goes to the host too.
  bool returns_outputs = false;
  /// Gradients come down in fp32, and may go up first.
  bool accumulates = false;
  /// What layers are told.
  bool is_training = false;
  /// Takes the choice from the planner, which only cuts it down to what the stages can spare.
  std::optional<ShelfSize> shelf;
  /// See LayerList.
  bool saves_attention = true;

  friend bool operator==(const CallSettings&, const CallSettings&) = default;
};

/// A figure for each thing that is done with a layer.
struct LayerTimes {
  double forward = 0;
  double recompute = 0;
  double backward = 0;
  double update = 0;
};

/// A call to be planned. The calls that alternate on a runtime are planned together, as a cycle.
struct PlanRequest {
  std::vector<LayerCost> layers;
  /// So many leading layers run on the host.
  int host_layers = 0;
  /// Backward stops at this layer. The number of layers means that there is no backward.
  int first_trained = 0;
  bool has_loss = true;
  int micro_batches = 1;
  CallSettings settings;

  /// Host memory for weights, gradients and the optimizer.
  std::size_t state_bytes = 0;
  /// What fp32 gradients add to that.
  std::size_t widening_bytes = 0;

  /// How often the call is made in its cycle.
  int repeats = 1;
  /// Whether they are the outputs of the call before it in the cycle.
  bool inputs_are_fed = false;
  bool labels_are_fed = false;
  /// The mean micro-batch's size, as a share of the largest's.
  double fill = 1;
  /// For each layer, its measured seconds over its estimated ones. Empty until measured.
  std::vector<LayerTimes> corrections;
  /// What the host took to add up shared gradients, once measured.
  std::optional<double> combine_seconds;

  int size() const { return static_cast<int>(layers.size()); }
  /// The lowest layer that a device runs backwards.
  int lowest_backward() const { return first_trained > host_layers ? first_trained : host_layers; }
};

enum class StageKind {
  forward,
  /// Forward, loss and backward in one visit, with nothing recomputed.
  fused,
  /// Each layer is recomputed from its saved input, then run backwards.
  backward,
};

/// The layers [begin, end).
struct Stage {
  StageKind kind = StageKind::forward;
  int begin = 0;
  int end = 0;
  bool on_host = false;
  /// What one micro-batch uploads, at most.
  std::size_t inbox_bytes = 0;
  /// What a visit needs on its device, not counting the shelf or what it prefetches for the next.
  std::size_t device_bytes = 0;
  /// It goes to the device of the stage before, and the turn does not advance.
  bool same_device = false;
};

/// A plan, and all else that is decided for a call.
struct Schedule {
  /// In the order of their visits, the host's included.
  std::vector<Stage> stages;
  /// Micro-batches in a round. The last round may be shorter.
  int round_size = 0;
  /// See ShelfSize. Every visit leaves room for it.
  std::size_t shelf_bytes = 0;
  std::size_t shelf_weight_bytes = 0;
  /// Pool memory, for activations and whatever else is in transit.
  std::size_t host_bytes = 0;
  /// The predicted time of a steady step: of the whole cycle, if the call is part of one.
  double seconds = 0;
};

/// Not even one layer at a time fits on a device.
class LayerTooLarge : public InputError {
 public:
  LayerTooLarge(const std::string& message, std::size_t needed)
      : InputError(message), needed_(needed) {}
  /// The least device memory for which there is a plan.
  std::size_t needed() const { return needed_; }

 private:
  std::size_t needed_;
};

/// A device stage of those layers, with its sizes filled in.
Stage make_stage(const PlanRequest& request, StageKind kind, int begin, int end);

/// One layer a stage, which needs the least memory.
Plan finest_plan(const PlanRequest& request);
/// Throws LayerTooLarge unless the finest plan fits.
void check_layers_fit(const PlanRequest& request, const Machine& machine);
/// A user's plan as this kind of call runs it. Throws InputError unless it is whole and fits.
Plan checked_plan(const PlanRequest& request, const Machine& machine, const Plan& plan);

/// The schedule of a plan that is whole, but for its `seconds`. It has as few rounds as host memory
/// allows.
Schedule schedule_of(const PlanRequest& request, const Machine& machine, const Plan& plan,
                     const ShelfSize& shelf = {});
Plan plan_of(const Schedule& schedule);

/// What the largest visit needs on its device.
std::size_t largest_visit(const Schedule& schedule);

/// The host memory that a run takes.
struct HostBytes {
  std::size_t state = 0;
  std::size_t pool = 0;
  /// What CPU devices use of their arenas, at most.
  std::size_t arenas = 0;

  std::size_t total() const { return state + pool + arenas; }
};
HostBytes host_bytes_of(const PlanRequest& request, const Machine& machine,
                        const Schedule& schedule);
/// What one device uses of its arena, at most: the shelf, and a visit at either end.
std::size_t arena_bytes_of(const PlanRequest& request, const Machine& machine,
                           const Schedule& schedule);

}  // namespace rondo
