#include "rondo/runtime/hosts/link.h"

#if RONDO_NCCL

#include <dlfcn.h>
#include <nccl.h>

#include <cstring>

#include "rondo/core/check.h"
#include "rondo/core/cuda/stream.h"
#include "rondo/core/plugin.h"

namespace rondo {
namespace {

// In the whole process, so that a preloaded library can stand in for NCCL.
void* find_symbol(const char* name) {
  void* symbol = ::dlsym(RTLD_DEFAULT, name);
  if (symbol == nullptr) fail<DeviceError>("NCCL lacks the function {}", name);
  return symbol;
}

#define RONDO_NCCL_FUNCTION(name)                                             \
  decltype(&::name) name = /* NOLINT(bugprone-macro-parentheses): a member */ \
      reinterpret_cast<decltype(&::name)>(find_symbol(#name))

struct Functions {
  RONDO_NCCL_FUNCTION(ncclGetUniqueId);
  RONDO_NCCL_FUNCTION(ncclCommInitRank);
  RONDO_NCCL_FUNCTION(ncclCommGetAsyncError);
  RONDO_NCCL_FUNCTION(ncclCommAbort);
  RONDO_NCCL_FUNCTION(ncclGetErrorString);
  RONDO_NCCL_FUNCTION(ncclGroupStart);
  RONDO_NCCL_FUNCTION(ncclGroupEnd);
  RONDO_NCCL_FUNCTION(ncclSend);
  RONDO_NCCL_FUNCTION(ncclRecv);
  RONDO_NCCL_FUNCTION(ncclBroadcast);
};

#undef RONDO_NCCL_FUNCTION

class NcclLink final : public Link, private Functions {
 public:
  NcclLink(Cluster& cluster, std::size_t bucket_bytes, int card)
      : Link(cluster, bucket_bytes),
        device_(make_cuda_device(
            card, {.memory = kNcclLanes * lane_bytes(bucket_bytes, cluster.size())})) {
    for (int i = 0; i < kNcclLanes; ++i) add_lane(device_->add_stream());
  }
  // Every collective has ended by now, or never will. Unlike ncclCommDestroy, aborting waits for no
  // other host.
  ~NcclLink() override {
    NcclLink::abandon();
    drop_lanes();
  }

  void connect() {
    ncclUniqueId id{};
    if (cluster().is_lead()) check(ncclGetUniqueId(&id));
    const std::string bytes = cluster().from_lead(std::string(id.internal, sizeof id.internal));
    std::memcpy(id.internal, bytes.data(), sizeof id.internal);
    Lane& lane = lanes().front();
    as_cuda(*lane.stream).handle();  // makes the card current
    if (const ncclResult_t status =
            ncclCommInitRank(&communicator_, cluster().size(), id, cluster().rank());
        status != ncclSuccess) {
      communicator_ = nullptr;
      fail<DeviceError>(
          "NCCL cannot connect the hosts: {}. Each needs a card of its own. NCCL_DEBUG=WARN says "
          "more, and --collectives mpi does without NCCL.",
          ncclGetErrorString(status));
    }

    // NCCL takes the memory for a connection when it is first used.
    Messenger::Layout slots{std::vector(cluster().size(), 1)};
    for (int rank = 0; rank < cluster().size(); ++rank)
      slots.offsets.push_back(static_cast<int>(rank * slot_bytes()));
    lane.stream->zero(lane.sent->data(), slot_bytes() * cluster().size());
    all_to_all(lane, slots);
    all_gather(lane, slots);
    wait(lane);
  }

  Allocator& allocator() override { return *device_; }

  void all_to_all(Lane& lane, const Messenger::Layout& slots) override {
    const int own = slots.sizes[cluster().rank()];
    for_each_rank(lane, [&](int rank, cudaStream_t stream) {
      const int offset = slots.offsets[rank];
      if (const int size = slots.sizes[rank]; size > 0)
        check(ncclSend(lane.sent->data() + offset, size, ncclUint8, rank, communicator_, stream));
      if (own > 0)
        check(
            ncclRecv(lane.received->data() + offset, own, ncclUint8, rank, communicator_, stream));
    });
  }

  // ncclAllGather needs slots of one size.
  void all_gather(Lane& lane, const Messenger::Layout& slots) override {
    for_each_rank(lane, [&](int rank, cudaStream_t stream) {
      std::byte* slot = lane.sent->data() + slots.offsets[rank];
      if (const int size = slots.sizes[rank]; size > 0)
        check(ncclBroadcast(slot, slot, size, ncclUint8, rank, communicator_, stream));
    });
  }

  void wait(Lane& lane) override {
    const Event event = lane.stream->record(Waiter::stream);
    cluster().wait(Channel::data, [&] {
      ncclResult_t status = ncclSuccess;
      check(ncclCommGetAsyncError(communicator_, &status));
      check(status);
      return event.is_complete();
    });
  }

  void abandon() noexcept override {
    if (communicator_ == nullptr) return;
    ncclCommAbort(std::exchange(communicator_, nullptr));
    for (Lane& lane : lanes()) {
      try {
        lane.stream->synchronize();
      } catch (const Error&) {  // a stream that has failed does no more work either
      }
    }
  }

 private:
  void check(ncclResult_t status) const {
    if (status != ncclSuccess) fail<DeviceError>("NCCL: {}", ncclGetErrorString(status));
  }

  void for_each_rank(Lane& lane, const std::function<void(int, cudaStream_t)>& queue) {
    if (communicator_ == nullptr) fail<Error>("the hosts have lost each other");
    cudaStream_t stream = as_cuda(*lane.stream).handle();
    check(ncclGroupStart());
    for (int rank = 0; rank < cluster().size(); ++rank) queue(rank, stream);
    check(ncclGroupEnd());
  }

  std::shared_ptr<Device> device_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::string nccl_problem() {
  return load_library(fmt::format("libnccl.so.{}", NCCL_MAJOR), RONDO_NCCL_DIR);
}

std::unique_ptr<Link> make_nccl_link(Cluster& cluster, std::size_t bucket_bytes, int card) {
  auto link = std::make_unique<NcclLink>(cluster, bucket_bytes, card);
  link->connect();
  return link;
}

}  // namespace rondo

#endif
