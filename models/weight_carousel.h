#pragma once

#include <vector>

#include "rondo/core/context.h"
#include "rondo/core/device.h"
#include "rondo/core/module.h"

namespace rondo {

/// The weights of layers that one device runs in order, again and again. As many as fit stay on it.
/// The others take turns in two buffers, and each goes up while the layers before it compute.
class WeightCarousel {
 public:
  /// The least `room` that will do.
  static std::size_t least_bytes(const Layers& layers);

  /// With no device, the weights are used where they are. They must not change while this lives.
  WeightCarousel(const Layers& layers, Device* device, Stream& compute, std::size_t room);

  /// Valid for what is queued on `compute` until the next call.
  std::span<const Binding> bindings(std::size_t layer);
  /// What goes up in each round.
  std::size_t streamed_bytes() const;

 private:
  struct Entry {
    std::vector<ParameterBlock*> blocks;
    std::size_t bytes = 0;
    std::vector<Binding> bindings;
    bool stays = true;
  };
  struct Slot {
    Tensor memory;
    const Entry* holds = nullptr;
    Event uploaded;
  };

  static std::vector<Entry> list_entries(const Layers& layers);
  void upload(Entry& entry, const Tensor& memory, Stream& stream);
  void fill(Slot& slot, Entry& entry);

  std::vector<Entry> entries_;
  Stream& compute_;
  Stream* uploads_ = nullptr;
  Slot current_, next_;
};

}  // namespace rondo
