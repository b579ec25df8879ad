#pragma once

#include "rondo/core/device.h"
#include "rondo/runtime/hosts/cluster.h"

namespace rondo {

/// So many buckets take turns on a card.
constexpr int kNcclLanes = 2;

/// What carries gradients and weights between hosts. Its buffers have a slot for each rank, of
/// which `slots` says how much is used. For one thread.
class Link {
 public:
  /// A stream with buffers of its own, so that one bucket is copied while another travels.
  struct Lane {
    Stream* stream;
    std::string track;
    /// Each has `slot_bytes` for every rank.
    std::shared_ptr<Storage> sent, received;
    /// For one slot in fp32, and for FinishGradient's partial sums and then its result.
    std::shared_ptr<Storage> sum, squares;
  };

  Link(Cluster& cluster, std::size_t bucket_bytes);
  virtual ~Link() = default;

  /// What one lane takes.
  static std::size_t lane_bytes(std::size_t bucket_bytes, int hosts);

  Cluster& cluster() const { return cluster_; }
  std::size_t slot_bytes() const { return slot_bytes_; }
  std::vector<Lane>& lanes() { return lanes_; }
  /// For the kernels on its streams, which take nothing from it.
  virtual Allocator& allocator() = 0;

  /// Each rank gets its own slot of everyone's `sent`, in the sender's slot of `received`.
  virtual void all_to_all(Lane& lane, const Messenger::Layout& slots) = 0;
  /// Each rank's own slot of `sent` goes to everyone's.
  virtual void all_gather(Lane& lane, const Messenger::Layout& slots) = 0;
  /// Until the lane's work has ended.
  virtual void wait(Lane& /*lane*/) {}
  /// After a failure. No lane touches host memory from then on.
  virtual void abandon() noexcept {}

 protected:
  void add_lane(Stream& stream);
  /// Before the allocator goes.
  void drop_lanes() { lanes_.clear(); }

 private:
  Cluster& cluster_;
  std::size_t slot_bytes_;
  std::vector<Lane> lanes_;
};

/// Through MPI, from host memory.
std::unique_ptr<Link> make_mpi_link(Cluster& cluster, std::size_t bucket_bytes);

/// Why NCCL cannot be used. Empty if it can.
std::string nccl_problem();
/// Through NCCL, on that card. A collective. Call it before a runtime takes the card's memory.
std::unique_ptr<Link> make_nccl_link(Cluster& cluster, std::size_t bucket_bytes, int card);

}  // namespace rondo
