#pragma once

#include <span>

#include "rondo/core/parallel.h"
#include "rondo/core/work_queue.h"
#include "rondo/runtime/hosts/link.h"
#include "rondo/runtime/hosts/shards.h"
#include "rondo/runtime/timeline.h"

namespace rondo {

/// Makes one update of the hosts' gradients. Its thread issues every collective of a step, in an
/// order that depends on the model alone.
///
/// Blocks travel in buckets: small ones share one, and a large one fills several. Gradients cross
/// in their own dtype, each range to the host that owns it, which adds them in fp32 in the order of
/// the ranks. That is half the bytes of reducing in fp32, and the same bits over any link.
class Exchange {
 public:
  /// An array with a block's elements.
  struct Item {
    const ParameterBlock* block;
    Tensor array;
    int layer;
    Timeline* timeline;
    /// Says whether the array may be used. If it is to wait, it returns once that is so.
    std::function<bool(bool waits)> is_ready;
    /// Called, in the items' order, once it is no longer used.
    std::function<void()> on_end = {};
  };

  Exchange(std::unique_ptr<Link> link, Shards shards, ThreadPool& threads);
  ~Exchange() { tasks_.close(); }

  Cluster& cluster() const { return link_->cluster(); }
  const Shards& shards() const { return shards_; }
  /// Runs `task` on its thread. It must not throw.
  void post(std::function<void()> task) { tasks_.push(std::move(task)); }

  // For that thread. A failure is the whole cluster's.

  /// Leaves the sum over the hosts in this one's ranges, and returns their sum of squares.
  double reduce(std::span<const Item> gradients);
  /// Fills the other hosts' ranges with what they have there.
  void gather(std::span<const Item> weights);

 private:
  struct Bucket;
  using Send = std::function<void(Link::Lane&, Bucket&)>;

  std::vector<Bucket> fill_buckets(std::span<const Item> items) const;
  std::vector<Bucket> carry(std::span<const Item> items, Activity activity, const Send& send);
  void add_up(Link::Lane& lane, Bucket& bucket) const;

  std::unique_ptr<Link> link_;
  Shards shards_;
  WorkQueue<std::function<void()>> tasks_;
  std::jthread thread_;
};

}  // namespace rondo
