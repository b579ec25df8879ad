#include "rondo/runtime/stage_weights.h"

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/kernels/gradient_norm.h"
#include "rondo/runtime/gradient_shares.h"

namespace rondo {
namespace {

// Smaller copies would cost more in launches than they gain in overlap.
constexpr std::size_t kMinChunkBytes = std::size_t{4} << 20;

// One layer's gradient overwrites its weights, while another layer might still need them.
bool may_use_shelf(const BlockUse& use) { return !use.needs_gradient || !use.is_shared; }

}  // namespace

StageWeights::StageWeights(Visit visit, Lanes& lanes, Shelf& shelf, End end)
    : visit_(std::move(visit)),
      call_(*visit_.call),
      lanes_(lanes),
      shelf_(shelf),
      allocator_(*lanes.device, end) {
  const Stage& stage = visit_.stage;
  for (int i = 0; i < stage.end - stage.begin; ++i) {
    const int layer = stage.kind == StageKind::backward ? stage.end - 1 - i : stage.begin + i;
    const std::vector<BlockUse>& uses = call_.layers()[layer].blocks;
    LayerState& state = layers_[layer];
    state.first_resident = residents_.size();
    state.bindings.reserve(uses.size());
    for (const BlockUse& use : uses) {
      Binding& binding = state.bindings.emplace_back(use.binding());
      Resident& resident =
          residents_.emplace_back(Resident{layer, &use, &call_.booking(use), &binding});
      if (may_use_shelf(use)) binding.weights = shelf.find(resident.booking->weights.version);
      resident.is_on_shelf = binding.weights.defined();
      if (resident.is_on_shelf) resident.uploaded_bytes = use.weight_bytes();
    }
  }
}

std::span<StageWeights::Resident> StageWeights::residents_of(int layer) {
  const LayerState& state = layers_.at(layer);
  return std::span(residents_).subspan(state.first_resident, state.bindings.size());
}

bool StageWeights::makes_gradient(const Resident& resident) const {
  return visit_.stage.kind != StageKind::forward && resident.use->needs_gradient;
}

// Unchanged, and on this device. In a call that accumulates, no gradient overwrites the weights.
bool StageWeights::is_wanted_again(const Resident& resident) const {
  return may_use_shelf(*resident.use) &&
         (!resident.use->needs_gradient || !call_.makes_gradients() || call_.terms().accumulates ||
          visit_.comes_back[resident.layer - visit_.stage.begin]);
}

bool StageWeights::has_sum_on_host(const Resident& resident) const {
  return visit_.round > 0 ||
         (resident.use->writes_gradient && resident.booking->gradient.earlier.defined());
}

void StageWeights::allocate_weights(Resident& resident) {
  Tensor& weights = resident.binding->weights;
  if (weights.defined()) return;
  const ParameterBlock& block = *resident.use->block;
  if (is_wanted_again(resident)) {
    weights = shelf_.allocate_weights(block.elements(), block.dtype(),
                                      call_.order().schedule.shelf_weight_bytes);
  }
  resident.is_on_shelf = weights.defined();
  if (!resident.is_on_shelf)
    weights = allocate_tensor(allocator_, lanes_.weights_up, {block.elements()}, block.dtype());
  storage_of(weights).used_on(lanes_.compute);
}

void StageWeights::upload(Resident& resident, std::size_t bytes) {
  if (bytes == 0) return;
  const std::size_t done = resident.uploaded_bytes;
  {
    const Timeline::Span span(call_.timeline(), lanes_.weights_up, lanes_.weights_up_track,
                              Activity::weights_up, resident.layer, -1, bytes);
    lanes_.weights_up.copy(address_of<std::byte>(resident.binding->weights) + done,
                           address_of<std::byte>(resident.booking->weights.weights) + done, bytes);
  }
  resident.uploaded_bytes += bytes;
  resident.uploaded = lanes_.weights_up.record(Waiter::stream);
}

bool StageWeights::waits_for_update() const {
  return std::ranges::any_of(residents_, [](const Resident& resident) {
    return !resident.booking->weights.after.are_ready();
  });
}

void StageWeights::prefetch(std::size_t room, int parts, const Event& after) {
  std::size_t fitting = 0;
  std::size_t left = 0;
  for (std::size_t held = 0; fitting < residents_.size(); ++fitting) {
    const Resident& resident = residents_[fitting];
    if (!resident.is_on_shelf) held += aligned_size(resident.use->weight_bytes());
    if (held > room || !resident.booking->weights.after.are_ready()) break;
    left += resident.bytes_left();
  }
  if (left == 0) return;

  has_prefetched_ = true;
  lanes_.weights_up.wait(after);
  std::size_t budget = std::max<std::size_t>(kMinChunkBytes, aligned_size(ceil_div(left, parts)));
  for (std::size_t i = 0; i < fitting && budget > 0; ++i) {
    allocate_weights(residents_[i]);
    const std::size_t bytes = std::min(budget, residents_[i].bytes_left());
    upload(residents_[i], bytes);
    budget -= bytes;
  }
}

void StageWeights::allocate() {
  for (Resident& resident : residents_) {
    allocate_weights(resident);
    if (!is_wanted_again(resident) && makes_gradient(resident))
      shelf_.forget(resident.booking->weights.version);
  }
  for (Resident& resident : residents_) {
    if (!makes_gradient(resident)) continue;
    Tensor& sum = resident.binding->gradient;
    sum =
        allocate_tensor(allocator_, has_sum_on_host(resident) ? lanes_.weights_up : lanes_.compute,
                        {resident.use->block->elements()}, DType::fp32);
    storage_of(sum).used_on(lanes_.compute);
    resident.sum_of_squares = allocate_tensor(allocator_, lanes_.compute, {}, DType::fp64);
  }
}

std::span<const Binding> StageWeights::bindings(int layer) {
  LayerState& state = layers_.at(layer);
  if (std::exchange(state.is_ready, true)) return state.bindings;
  for (Resident& resident : residents_of(layer)) {
    resident.booking->weights.after.wait();
    upload(resident, resident.bytes_left());
    lanes_.compute.wait(resident.uploaded);
    if (resident.is_on_shelf && is_wanted_again(resident))
      shelf_.keep(resident.booking->weights.version, resident.binding->weights);
  }
  start_sums(layer);
  return state.bindings;
}

// Sums go on from where the last round or call left them. So the host adds nothing, and the
// additions come in the order that they would in one round.
void StageWeights::start_sums(int layer) {
  const std::span<Resident> residents = residents_of(layer);
  const auto has_sum = [&](const Resident& resident) { return makes_gradient(resident); };
  if (std::none_of(residents.begin(), residents.end(), has_sum)) return;
  if (visit_.round > 0)
    lanes_.weights_up.wait(call_.take({Cargo::sums, layer, visit_.round - 1}).ready);

  for (std::size_t i = 0; i < residents.size(); ++i) {
    const Resident& resident = residents[i];
    if (!makes_gradient(resident)) continue;
    const Tensor& sum = resident.binding->gradient;
    if (!has_sum_on_host(resident)) {
      lanes_.compute.zero(address_of(sum), sum.bytes());
      continue;
    }
    if (visit_.round == 0) open_gradient(call_, *resident.booking);
    const Tensor& from = resident.use->writes_gradient ? resident.booking->gradient.sums
                                                       : call_.share(layer, i).dense;
    {
      const Timeline::Span span(call_.timeline(), lanes_.weights_up, lanes_.weights_up_track,
                                Activity::gradients_up, layer, -1, sum.bytes());
      lanes_.weights_up.copy(address_of(sum), address_of(from), sum.bytes());
    }
    lanes_.compute.wait(lanes_.weights_up.record(Waiter::stream));
  }
}

void StageWeights::download(int layer, const Tensor& to, const Tensor& from) {
  {
    const Timeline::Span span(call_.timeline(), lanes_.down, lanes_.down_track,
                              Activity::gradients_down, layer, -1, from.bytes());
    lanes_.down.copy(address_of(to), address_of(from), from.bytes());
  }
  // The call holds `to` until it has ended.
  storage_of(from).used_until(lanes_.down.record(Waiter::stream));
}

void StageWeights::send_gradients(int layer) {
  const std::span<Resident> residents = residents_of(layer);
  const Context context(lanes_.compute, allocator_);
  bool has_sent = false;
  for (std::size_t i = 0; i < residents.size(); ++i) {
    const Resident& resident = residents[i];
    if (!makes_gradient(resident)) continue;
    has_sent = true;
    const Tensor& sum = resident.binding->gradient;
    // A fused product makes a gradient for all its parts.
    for (const Parameter& frozen : resident.use->frozen) {
      const Tensor part = view(sum, state_of(frozen).offset(), frozen.shape());
      lanes_.compute.zero(address_of(part), part.bytes());
    }

    GradientShare& share = call_.share(layer, i);
    const ParameterBlock::GradientBooking& booking = resident.booking->gradient;
    Tensor from = sum;
    Tensor to = booking.sums;
    if (!resident.use->writes_gradient) {
      if (visit_.round == 0)
        share.dense = allocate_tensor(call_.pool(), lanes_.down, sum.shape(), DType::fp32);
      to = share.dense;
    } else if (visit_.is_last_round()) {
      to = booking.gradient;
      // The weights have served, and are just the size of the rounded gradient.
      if (to.dtype() != DType::fp32) from = resident.binding->weights;
      lanes_.compute.wait_all(storage_of(from).uses());  // a layer may have returned its weights
      finish_gradient(sum, from, resident.sum_of_squares);
      share.sum_of_squares = allocate_tensor(call_.pool(), lanes_.down, {}, DType::fp64);
    }
    if (resident.use->writes_gradient) booking.after.wait();
    lanes_.download_after_compute();
    if (share.sum_of_squares.defined())
      download(layer, share.sum_of_squares, resident.sum_of_squares);
    download(layer, to, from);
    if (resident.booking->landing && resident.use->is_only_use && visit_.is_last_round())
      resident.booking->landing->announce(lanes_.down.record(Waiter::host));
  }
  if (has_sent && !visit_.is_last_round())
    call_.put({Cargo::sums, layer, visit_.round}, {{}, lanes_.down.record(Waiter::stream)});
}

}  // namespace rondo
