#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "rondo/core/error.h"

// Planning is pure functions on plain data. The loss counts as the last layer.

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

  double forward_flops = 0;
  /// Of a recomputed forward pass and its backward pass.
  double backward_flops = 0;
  /// Of a kept forward pass and its backward pass.
  double fused_flops = 0;

  /// Raises each figure to the other's.
  void cover(const LayerCost& other);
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
  /// What a visit needs on its device, not counting what it prefetches for the next.
  std::size_t device_bytes = 0;
};

/// Stages in the order of their visits.
using Plan = std::vector<Stage>;

struct PlanRequest {
  std::span<const LayerCost> layers;
  /// So many leading layers run on the host.
  int host_layers = 0;
  /// Backward stops at this layer. The number of layers means that there is no backward.
  int first_trained = 0;
  int devices = 1;
  int micro_batches = 1;
  std::size_t device_memory = 0;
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

/// A stage of those layers, with its sizes filled in.
Stage make_stage(const PlanRequest& request, StageKind kind, int begin, int end);

/// The plan whose device stages are `stages`: adds the host's around them.
Plan with_host_stages(const PlanRequest& request, Plan stages);

/// The time of a call, in FLOPs of one device: visits go to the devices in turn, and a micro-batch
/// starts when the stage before has finished it.
double simulate(const PlanRequest& request, const Plan& plan);

/// The fastest plan found that fits. Throws LayerTooLarge.
Plan make_plan(const PlanRequest& request);

/// "F 1-9, F 10-18, FB 19-21, B 16-18, ...", without the host's stages.
std::string to_string(const Plan& plan);

}  // namespace rondo
