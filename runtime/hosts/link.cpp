#include "rondo/runtime/hosts/link.h"

#include "rondo/core/check.h"
#include "rondo/kernels/gradient_norm.h"

namespace rondo {
namespace {

constexpr std::size_t kSquaresBytes =
    (FinishGradient::partial_count(INT32_MAX) + 1) * sizeof(double);

std::size_t slot_bytes_of(std::size_t bucket_bytes, int hosts) {
  return std::max<std::size_t>(bucket_bytes / hosts / kAlignment, 1) * kAlignment;
}

class MpiLink final : public Link, private Allocator {
 public:
  MpiLink(Cluster& cluster, std::size_t bucket_bytes) : Link(cluster, bucket_bytes) {
    add_lane(stream_);
  }

  Allocator& allocator() override { return *this; }

  void all_to_all(Lane& lane, const Messenger::Layout& slots) override {
    const Messenger::Layout received{std::vector(cluster().size(), slots.sizes[cluster().rank()]),
                                     slots.offsets};
    cluster().all_to_all(Channel::data, lane.sent->data(), slots, lane.received->data(), received);
  }
  void all_gather(Lane& lane, const Messenger::Layout& slots) override {
    cluster().all_gather(Channel::data, lane.sent->data(), slots);
  }

 private:
  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& /*stream*/) override {
    return allocate_host_pages(bytes);
  }

  HostStream stream_;
};

}  // namespace

Link::Link(Cluster& cluster, std::size_t bucket_bytes)
    : cluster_(cluster), slot_bytes_(slot_bytes_of(bucket_bytes, cluster.size())) {}

std::size_t Link::lane_bytes(std::size_t bucket_bytes, int hosts) {
  return slot_bytes_of(bucket_bytes, hosts) * 2 * (hosts + 1) + aligned_size(kSquaresBytes);
}

void Link::add_lane(Stream& stream) {
  const auto allocate = [&](std::size_t bytes) { return allocator().allocate(bytes, stream); };
  const std::size_t all_slots = slot_bytes_ * cluster_.size();
  lanes_.push_back({&stream, fmt::format("network {}", lanes_.size()), allocate(all_slots),
                    allocate(all_slots), allocate(2 * slot_bytes_), allocate(kSquaresBytes)});
}

std::unique_ptr<Link> make_mpi_link(Cluster& cluster, std::size_t bucket_bytes) {
  return std::make_unique<MpiLink>(cluster, bucket_bytes);
}

#if !RONDO_NCCL
std::string nccl_problem() { return "this build has no NCCL"; }

std::unique_ptr<Link> make_nccl_link(Cluster& /*cluster*/, std::size_t /*bucket_bytes*/,
                                     int /*card*/) {
  throw InputError(nccl_problem());
}
#endif

}  // namespace rondo
