#pragma once

#include <map>
#include <vector>

#include "rondo/runtime/lanes.h"
#include "rondo/runtime/visit.h"

namespace rondo {

/// The weights and gradient sums of one visit on its device, from prefetch to download.
class StageWeights {
 public:
  /// Takes memory from the arena's `end`, and none yet.
  StageWeights(const Visit& visit, Lanes& lanes, End end);

  End end() const { return allocator_.end(); }

  /// While the visit before runs: uploads one of `parts` equal shares of what is left, after
  /// `after`. Holds at most `room` bytes in all. Never blocks: stops at a block not yet updated.
  void prefetch(std::size_t room, int parts, const Event& after);
  bool has_prefetched() const { return allocated_ > 0; }

  /// When the visit starts: takes the rest of the memory, before any activation does.
  void allocate();
  /// See Site::bindings.
  std::span<const Binding> bindings(int layer);
  /// See Site::send_gradients. The layer's weights on the device are lost.
  void send_gradients(int layer);

 private:
  struct Resident {
    const BlockUse* use;
    Binding* binding;
    Tensor sum_of_squares;
    std::size_t uploaded_bytes = 0;
    Event uploaded;
  };
  struct LayerState {
    std::vector<Binding> bindings;
    std::size_t first_resident = 0;
    bool is_ready = false;
  };

  void allocate_next_weights();
  void upload(Resident& resident, std::size_t bytes);
  void download(const Tensor& to, const Tensor& from);

  Call& call_;
  bool with_gradients_;
  Lanes& lanes_;
  EndAllocator allocator_;
  std::map<int, LayerState> layers_;
  std::vector<Resident> residents_;  // in the order of their first use
  std::size_t allocated_ = 0;        // so many of them have memory for their weights
};

}  // namespace rondo
