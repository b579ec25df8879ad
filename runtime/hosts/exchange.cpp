#include "rondo/runtime/hosts/exchange.h"

#include <numeric>

#include "rondo/core/elementwise.h"
#include "rondo/core/launch.h"
#include "rondo/kernels/gradient_norm.h"

namespace rondo {

struct Exchange::Bucket {
  enum class Way { in, out };

  DType dtype;
  /// The items that it has parts of, and how many items have no later part.
  Range items;
  std::int64_t ended_items = 0;
  /// For each rank, the host memory that its slot stands for.
  std::vector<std::vector<std::span<std::byte>>> parts;
  Messenger::Layout slots;
  double sum_of_squares = 0;

  void copy(Stream& stream, Way way, int rank, std::byte* slot) const {
    for (const std::span<std::byte> part : parts[rank]) {
      way == Way::in ? stream.copy(slot, part.data(), part.size())
                     : stream.copy(part.data(), slot, part.size());
      slot += part.size();
    }
  }
};

Exchange::Exchange(std::unique_ptr<Link> link, Shards shards, ThreadPool& threads)
    : link_(std::move(link)), shards_(std::move(shards)), thread_([this, &threads] {
        const ThreadPool::Scope scope(threads);
        while (const auto task = tasks_.pop()) (*task)();
      }) {
  shards_.assign(cluster().rank());
}

std::vector<Exchange::Bucket> Exchange::fill_buckets(std::span<const Item> items) const {
  const int hosts = cluster().size();
  const auto slot_bytes = static_cast<std::int64_t>(link_->slot_bytes());
  Messenger::Layout no_slots{std::vector<int>(hosts), std::vector<int>(hosts)};
  for (int rank = 0; rank < hosts; ++rank)
    no_slots.offsets[rank] = static_cast<int>(rank * slot_bytes);

  std::vector<Bucket> buckets;
  for (std::int64_t index = 0; index < std::ssize(items); ++index) {
    const Item& item = items[index];
    const DType dtype = item.array.dtype();
    const auto width = static_cast<std::int64_t>(size_of(dtype));
    for (std::int64_t done = 0, left = 1; left > 0; done += slot_bytes) {
      std::vector<std::span<std::byte>> parts;
      bool fits = !buckets.empty() && buckets.back().dtype == dtype;
      left = 0;
      for (int rank = 0; rank < hosts; ++rank) {
        const Range range = shards_.range_of(*item.block, rank);
        const Range bytes = Range{done, done + slot_bytes}.within({0, range.size() * width});
        parts.emplace_back(address_of<std::byte>(item.array) + range.begin * width + bytes.begin,
                           bytes.size());
        fits = fits && buckets.back().slots.sizes[rank] + bytes.size() <= slot_bytes;
        left += range.size() * width - bytes.end;
      }
      if (!fits)
        buckets.push_back({dtype, {index}, index, decltype(Bucket::parts)(hosts), no_slots});
      Bucket& bucket = buckets.back();
      bucket.items.end = index + 1;
      for (int rank = 0; rank < hosts; ++rank) {
        bucket.parts[rank].push_back(parts[rank]);
        bucket.slots.sizes[rank] += static_cast<int>(parts[rank].size());
      }
    }
    buckets.back().ended_items = index + 1;
  }
  return buckets;
}

std::vector<Exchange::Bucket> Exchange::carry(std::span<const Item> items, Activity activity,
                                              const Send& send) {
  std::vector<Link::Lane>& lanes = link_->lanes();
  std::vector<Bucket> buckets;
  std::size_t landed = 0;
  std::int64_t ended_items = 0;
  const auto land_up_to = [&](std::size_t end) {
    for (; landed < end; ++landed) {
      link_->wait(lanes[landed % lanes.size()]);
      for (; ended_items < buckets[landed].ended_items; ++ended_items) {
        if (items[ended_items].on_end) items[ended_items].on_end();
      }
    }
  };
  try {
    buckets = fill_buckets(items);
    for (std::size_t index = 0; index < buckets.size(); ++index) {
      Bucket& bucket = buckets[index];
      for (const Item& item : items.subspan(bucket.items.begin, bucket.items.size())) {
        if (item.is_ready(/*waits=*/false)) continue;
        land_up_to(index);
        item.is_ready(/*waits=*/true);
      }
      Link::Lane& lane = lanes[index % lanes.size()];
      {
        const Item& first = items[bucket.items.begin];
        const std::vector<int>& sizes = bucket.slots.sizes;
        const Timeline::Span span(*first.timeline, *lane.stream, lane.track, activity, first.layer,
                                  -1, std::reduce(sizes.begin(), sizes.end()));
        send(lane, bucket);
      }
      if (index + 2 > lanes.size()) land_up_to(index + 2 - lanes.size());  // frees the next lane
    }
    land_up_to(buckets.size());
  } catch (...) {
    link_->abandon();
    cluster().fail(std::current_exception());
    throw;
  }
  return buckets;
}

// The rounded sum goes back to where this host's own gradient came from.
void Exchange::add_up(Link::Lane& lane, Bucket& bucket) const {
  const int own = cluster().rank();
  const auto count = static_cast<std::int64_t>(bucket.slots.sizes[own] / size_of(bucket.dtype));
  if (count == 0) return;
  std::byte* received = lane.received->data();
  auto* sum = reinterpret_cast<float*>(lane.sum->data());
  auto* partials = reinterpret_cast<double*>(lane.squares->data());
  double* squares = partials + FinishGradient::partial_count(count);
  const Context context(*lane.stream, link_->allocator());
  launch(Cast{bucket.dtype, received, DType::fp32, sum, count});
  for (int rank = 1; rank < cluster().size(); ++rank)
    launch(Sum{DType::fp32, sum, received + bucket.slots.offsets[rank], bucket.dtype, sum, count});
  std::byte* rounded = bucket.dtype == DType::fp32 ? lane.sum->data() : received;
  launch(FinishGradient{sum, bucket.dtype, rounded, partials, squares, count});
  bucket.copy(*lane.stream, Bucket::Way::out, own, rounded);
  lane.stream->copy(&bucket.sum_of_squares, squares, sizeof *squares);
}

double Exchange::reduce(std::span<const Item> gradients) {
  const auto send = [&](Link::Lane& lane, Bucket& bucket) {
    for (int rank = 0; rank < cluster().size(); ++rank)
      bucket.copy(*lane.stream, Bucket::Way::in, rank,
                  lane.sent->data() + bucket.slots.offsets[rank]);
    link_->all_to_all(lane, bucket.slots);
    add_up(lane, bucket);
  };
  double sum_of_squares = 0;
  for (const Bucket& bucket : carry(gradients, Activity::gradients_across, send))
    sum_of_squares += bucket.sum_of_squares;
  return sum_of_squares;
}

void Exchange::gather(std::span<const Item> weights) {
  carry(weights, Activity::weights_across, [&](Link::Lane& lane, Bucket& bucket) {
    const auto copy = [&](Bucket::Way way, int rank) {
      bucket.copy(*lane.stream, way, rank, lane.sent->data() + bucket.slots.offsets[rank]);
    };
    copy(Bucket::Way::in, cluster().rank());
    link_->all_gather(lane, bucket.slots);
    for (int rank = 0; rank < cluster().size(); ++rank) {
      if (rank != cluster().rank()) copy(Bucket::Way::out, rank);
    }
  });
}

}  // namespace rondo
