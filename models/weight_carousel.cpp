#include "rondo/models/weight_carousel.h"

#include <algorithm>

#include "rondo/core/parameter_block.h"

namespace rondo {
namespace {

std::size_t bytes_of(const ParameterBlock& block) {
  return aligned_size(block.elements() * size_of(block.dtype()));
}

}  // namespace

std::vector<WeightCarousel::Entry> WeightCarousel::list_entries(const Layers& layers) {
  std::vector<Entry> entries;
  for (const auto& layer : layers) {
    Entry& entry = entries.emplace_back();
    for (const Parameter& parameter : layer->parameters()) {
      ParameterBlock* block = state_of(parameter).block().get();
      if (std::ranges::count(entry.blocks, block) > 0) continue;
      entry.blocks.push_back(block);
      entry.bytes += bytes_of(*block);
    }
  }
  return entries;
}

std::size_t WeightCarousel::least_bytes(const Layers& layers) {
  std::size_t all = 0;
  std::size_t largest = 0;
  for (const Entry& entry : list_entries(layers)) {
    all += entry.bytes;
    largest = std::max(largest, entry.bytes);
  }
  return std::min(all, 2 * largest);
}

WeightCarousel::WeightCarousel(const Layers& layers, Device* device, Stream& compute,
                               std::size_t room)
    : entries_(list_entries(layers)), compute_(compute) {
  const bool has_data = compute.kind() != DeviceKind::shape_only;
  std::size_t all = 0;
  std::size_t largest = 0;
  for (Entry& entry : entries_) {
    all += entry.bytes;
    largest = std::max(largest, entry.bytes);
    for (ParameterBlock* block : entry.blocks) {
      if (has_data) block->wait_for_update();
      entry.bindings.push_back({block, has_data ? block->weights() : Tensor()});
    }
  }
  if (device == nullptr) return;

  const auto allocate = [&](std::size_t bytes) {
    return allocate_tensor(*device, compute, {static_cast<std::int64_t>(bytes)}, DType::uint8);
  };
  if (all > room) {
    uploads_ = &device->add_stream();
    for (Slot* slot : {&current_, &next_}) {
      slot->memory = allocate(largest);
      storage_of(slot->memory).used_on(*uploads_);
    }
    room -= 2 * largest;
  }
  for (Entry& entry : entries_) {
    entry.stays = entry.bytes <= room;
    if (entry.stays) {
      room -= entry.bytes;
      upload(entry, allocate(entry.bytes), compute);
    } else {
      for (ParameterBlock* block : entry.blocks) storage_of(block->weights()).pin(*device);
    }
  }
}

void WeightCarousel::upload(Entry& entry, const Tensor& memory, Stream& stream) {
  std::size_t offset = 0;
  for (std::size_t i = 0; i < entry.blocks.size(); ++i) {
    ParameterBlock& block = *entry.blocks[i];
    const Tensor& to = entry.bindings[i].weights =
        TensorParts::make(TensorParts::storage(memory), offset, {block.elements()}, block.dtype());
    if (stream.kind() != DeviceKind::shape_only) copy_into(to, block.weights(), stream);
    offset += bytes_of(block);
  }
}

void WeightCarousel::fill(Slot& slot, Entry& entry) {
  uploads_->wait(compute_.record(Waiter::stream));  // whatever used the slot has been queued
  upload(entry, slot.memory, *uploads_);
  slot.holds = &entry;
  slot.uploaded = uploads_->record(Waiter::stream);
}

std::span<const Binding> WeightCarousel::bindings(std::size_t layer) {
  Entry& entry = entries_[layer];
  if (entry.stays) return entry.bindings;
  if (current_.holds != &entry) std::swap(current_, next_);
  if (current_.holds != &entry) fill(current_, entry);
  for (std::size_t step = 1; step < entries_.size(); ++step) {
    Entry& following = entries_[(layer + step) % entries_.size()];
    if (following.stays) continue;
    if (next_.holds != &following) fill(next_, following);
    break;
  }
  compute_.wait(current_.uploaded);
  return entry.bindings;
}

std::size_t WeightCarousel::streamed_bytes() const {
  std::size_t bytes = 0;
  for (const Entry& entry : entries_) bytes += entry.stays ? 0 : entry.bytes;
  return bytes;
}

}  // namespace rondo
