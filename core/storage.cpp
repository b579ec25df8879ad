#include "rondo/core/storage.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "rondo/core/arena.h"
#include "rondo/core/check.h"
#include "rondo/core/device.h"

namespace rondo {
namespace {

[[noreturn]] void fail_on_host(std::size_t bytes) {
  fail<OutOfMemory>("the host refused {} of memory. Free some, or use a smaller model or batch.",
                    format_bytes(bytes));
}

}  // namespace

Storage::Storage(std::byte* data, std::size_t bytes, const Device* device, Release release)
    : data_(data), bytes_(bytes), device_(device), release_(std::move(release)) {}

Storage::~Storage() {
  try {
    for (Stream* stream : streams_) events_.add(stream->record(Waiter::stream));
    if (pinned_) events_.drain();
    pinned_.reset();
    release_(events_);
  } catch (...) {  // the device has failed, and whoever waits for its results is told
  }
}

void Storage::used_on(Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (std::find(streams_.begin(), streams_.end(), &stream) == streams_.end()) {
    streams_.push_back(&stream);
  }
}

void Storage::used_until(const Event& event) {
  const std::lock_guard lock(mutex_);
  events_.add(event);
}

EventSet Storage::uses() {
  const std::lock_guard lock(mutex_);
  return events_;
}

bool Storage::pin(Device& device) {
  if (device.kind() != DeviceKind::cuda) return true;
  const std::lock_guard lock(mutex_);
  if (!std::exchange(tried_pinning_, true)) pinned_ = device.pin(data_, bytes_);
  return pinned_ != nullptr;
}

std::shared_ptr<Storage> allocate_host(std::size_t bytes) {
  void* data = nullptr;
  if (::posix_memalign(&data, kAlignment, std::max<std::size_t>(bytes, 1)) != 0) {
    fail_on_host(bytes);
  }
  std::memset(data, 0, bytes);
  return std::make_shared<Storage>(static_cast<std::byte*>(data), bytes, nullptr,
                                   [data](const EventSet& events) {
                                     events.drain();
                                     std::free(data);
                                   });
}

std::shared_ptr<Storage> allocate_host_pages(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail_on_host(bytes);
  ::madvise(data, bytes, MADV_HUGEPAGE);  // only advice: fewer faults and TLB misses
  return std::make_shared<Storage>(static_cast<std::byte*>(data), bytes, nullptr,
                                   [data, bytes](const EventSet& events) {
                                     events.drain();
                                     ::munmap(data, bytes);
                                   });
}

}  // namespace rondo
