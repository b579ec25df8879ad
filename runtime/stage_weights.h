#pragma once

#include <map>
#include <vector>

#include "rondo/runtime/lanes.h"
#include "rondo/runtime/shelf.h"
#include "rondo/runtime/visit.h"

namespace rondo {

/// The weights and gradient sums of one visit on its device, from prefetch to download.
class StageWeights {
 public:
  /// Will take memory from the arena's `end`, or from the shelf.
  StageWeights(Visit visit, Lanes& lanes, Shelf& shelf, End end);

  End end() const { return allocator_.end(); }

  /// While the visit before runs: uploads one of `parts` equal shares of what is left, after
  /// `after`. Holds at most `room` bytes in all. Never blocks: stops at a block not yet updated.
  void prefetch(std::size_t room, int parts, const Event& after);
  bool waits_for_update() const;
  bool has_prefetched() const { return has_prefetched_; }

  /// When the visit starts: takes the rest of the memory, before any activation does.
  void allocate();
  /// See Site::bindings.
  std::span<const Binding> bindings(int layer);
  /// See Site::send_gradients. The layer's weights on the device are lost.
  void send_gradients(int layer);

 private:
  struct Resident {
    int layer;
    const BlockUse* use;
    const BlockBooking* booking;
    Binding* binding;
    /// The weights were found on the shelf, or have memory there.
    bool is_on_shelf = false;
    std::size_t uploaded_bytes = 0;
    Event uploaded;
    Tensor sum_of_squares;

    std::size_t bytes_left() const { return use->weight_bytes() - uploaded_bytes; }
  };
  struct LayerState {
    std::vector<Binding> bindings;
    std::size_t first_resident = 0;
    bool is_ready = false;
  };

  std::span<Resident> residents_of(int layer);
  bool makes_gradient(const Resident& resident) const;
  bool is_wanted_again(const Resident& resident) const;
  bool has_sum_on_host(const Resident& resident) const;
  void allocate_weights(Resident& resident);
  void upload(Resident& resident, std::size_t bytes);
  void start_sums(int layer);
  void download(int layer, const Tensor& to, const Tensor& from);

  Visit visit_;
  Call& call_;
  Lanes& lanes_;
  Shelf& shelf_;
  EndAllocator allocator_;
  std::map<int, LayerState> layers_;
  std::vector<Resident> residents_;  // in the order of their first use
  bool has_prefetched_ = false;
};

}  // namespace rondo
