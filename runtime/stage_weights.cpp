#include "rondo/runtime/stage_weights.h"

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/kernels/gradient_norm.h"

namespace rondo {
namespace {

// Smaller copies would cost more in launches than they gain in overlap.
constexpr std::size_t kMinChunkBytes = std::size_t{4} << 20;

}  // namespace

StageWeights::StageWeights(const Visit& visit, Lanes& lanes, End end)
    : call_(*visit.call),
      with_gradients_(visit.stage.kind != StageKind::forward),
      lanes_(lanes),
      allocator_(*lanes.device, end) {
  const Stage& stage = visit.stage;
  for (int i = 0; i < stage.end - stage.begin; ++i) {
    const int layer = stage.kind == StageKind::backward ? stage.end - 1 - i : stage.begin + i;
    const std::vector<BlockUse>& uses = call_.layers()[layer].blocks;
    LayerState& state = layers_[layer];
    state.first_resident = residents_.size();
    state.bindings.reserve(uses.size());
    for (const BlockUse& use : uses) {
      residents_.push_back({&use, &state.bindings.emplace_back(use.binding())});
    }
  }
}

void StageWeights::allocate_next_weights() {
  const Resident& resident = residents_[allocated_];
  const ParameterBlock& block = *resident.use->block;
  resident.binding->weights =
      allocate_tensor(allocator_, lanes_.weights_up, {block.elements()}, block.dtype());
  storage_of(resident.binding->weights).used_on(lanes_.compute);
  ++allocated_;
}

void StageWeights::upload(Resident& resident, std::size_t bytes) {
  if (bytes == 0) return;
  const std::size_t done = resident.uploaded_bytes;
  lanes_.weights_up.copy(address_of<std::byte>(resident.binding->weights) + done,
                         address_of<std::byte>(resident.use->block->weights()) + done, bytes);
  resident.uploaded_bytes += bytes;
  resident.uploaded = lanes_.weights_up.record(Waiter::stream);
}

void StageWeights::prefetch(std::size_t room, int parts, const Event& after) {
  std::size_t fitting = 0;
  std::size_t left = 0;
  for (std::size_t held = 0; fitting < residents_.size(); ++fitting) {
    const Resident& resident = residents_[fitting];
    held += aligned_size(resident.use->weight_bytes());
    if (held > room || !resident.use->is_updated()) break;
    left += resident.use->weight_bytes() - resident.uploaded_bytes;
  }
  if (left == 0) return;

  lanes_.weights_up.wait(after);
  std::size_t budget = std::max<std::size_t>(kMinChunkBytes, aligned_size(ceil_div(left, parts)));
  for (std::size_t i = 0; i < fitting && budget > 0; ++i) {
    if (i == allocated_) allocate_next_weights();
    Resident& resident = residents_[i];
    const std::size_t bytes =
        std::min(budget, resident.use->weight_bytes() - resident.uploaded_bytes);
    upload(resident, bytes);
    budget -= bytes;
  }
}

void StageWeights::allocate() {
  while (allocated_ < residents_.size()) allocate_next_weights();
  for (Resident& resident : residents_) {
    if (!with_gradients_ || !resident.use->needs_gradient) continue;
    resident.binding->gradient =
        allocate_tensor(allocator_, lanes_.compute, {resident.use->block->elements()}, DType::fp32);
    resident.sum_of_squares = allocate_tensor(allocator_, lanes_.compute, {}, DType::fp64);
  }
}

std::span<const Binding> StageWeights::bindings(int layer) {
  LayerState& state = layers_.at(layer);
  if (std::exchange(state.is_ready, true)) return state.bindings;
  for (Resident& resident :
       std::span(residents_).subspan(state.first_resident, state.bindings.size())) {
    resident.use->wait_for_update();
    upload(resident, resident.use->weight_bytes() - resident.uploaded_bytes);
    if (const Tensor& sum = resident.binding->gradient; sum.defined()) {
      lanes_.compute.zero(address_of(sum), sum.bytes());
    }
    lanes_.compute.wait(resident.uploaded);
  }
  return state.bindings;
}

void StageWeights::download(const Tensor& to, const Tensor& from) {
  lanes_.down.copy(address_of(to), address_of(from), from.bytes());
  const Event landed = lanes_.down.record(Waiter::stream);
  storage_of(from).used_until(landed);
  storage_of(to).used_until(landed);
}

void StageWeights::send_gradients(int layer) {
  const LayerState& state = layers_.at(layer);
  const Context context(lanes_.compute, allocator_);
  for (std::size_t i = 0; i < state.bindings.size(); ++i) {
    const Resident& resident = residents_[state.first_resident + i];
    const Tensor& sum = resident.binding->gradient;
    if (!sum.defined()) continue;
    // A fused product makes a gradient for all its parts.
    for (const Parameter& frozen : resident.use->frozen) {
      const Tensor part = view(sum, state_of(frozen).offset(), frozen.shape());
      lanes_.compute.zero(address_of(part), part.bytes());
    }

    GradientShare& share = call_.share(layer, i);
    if (!resident.use->writes_gradient) {
      share.dense = allocate_tensor(*lanes_.pool, lanes_.down, sum.shape(), DType::fp32);
      lanes_.download_after_compute();
      download(share.dense, sum);
      continue;
    }
    // The weights have served, and are just the size of the rounded gradient.
    const Tensor& weights = resident.binding->weights;
    const Tensor& gradient = weights.dtype() == DType::fp32 ? sum : weights;
    finish_gradient(sum, gradient, resident.sum_of_squares);
    share.sum_of_squares = allocate_tensor(*lanes_.pool, lanes_.down, {}, DType::fp64);
    lanes_.download_after_compute();
    download(share.sum_of_squares, resident.sum_of_squares);
    download(resident.use->block->gradient(), gradient);
  }
}

}  // namespace rondo
