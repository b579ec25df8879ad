#include "rondo/core/storage.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <utility>

#include "rondo/core/arena.h"
#include "rondo/core/check.h"
#include "rondo/core/device.h"
#include "rondo/core/topology.h"
#include "rondo/core/write_guard.h"

namespace rondo {
namespace {

[[noreturn]] void fail_on_host(std::size_t bytes) {
  fail<OutOfMemory>("the host refused {} of memory. Free some, or use a smaller model or batch.",
                    format_bytes(bytes));
}

[[noreturn]] void fail_in_folder(const std::filesystem::path& folder, int error) {
  fail("{}: cannot map weights to a file there: {}. Choose another folder.", folder.string(),
       std::generic_category().message(error));
}

std::shared_ptr<Storage> own_mapping(void* data, std::size_t bytes) {
  return std::make_shared<Storage>(static_cast<std::byte*>(data), bytes, nullptr,
                                   [data, bytes](const EventSet& events) {
                                     events.drain();
                                     ::munmap(data, bytes);
                                   });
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
  if (!pinned_ && can_be_pinned_) pinned_ = device.pin(data_, bytes_);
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
  std::shared_ptr<Storage> pages = own_mapping(data, bytes);
  Topology::of_this_machine().place(data, bytes);
  return pages;
}

std::shared_ptr<Storage> allocate_file_pages(std::size_t bytes,
                                             const std::filesystem::path& folder) {
  bytes = std::max<std::size_t>(bytes, 1);
  std::string name = folder / ".rondo-XXXXXX";
  const int file = ::mkostemp(name.data(), O_CLOEXEC);
  if (file < 0) fail_in_folder(folder, errno);
  ::unlink(name.c_str());  // so the space comes back however the process ends
  const WriteGuard guard;
  int error = EINTR;
  while (error == EINTR) error = ::posix_fallocate(file, 0, static_cast<off_t>(bytes));
  void* data = MAP_FAILED;
  if (error == 0) {
    data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    error = errno;
  }
  ::close(file);
  if (data == MAP_FAILED) fail_in_folder(folder, error);
  std::shared_ptr<Storage> pages = own_mapping(data, bytes);
  pages->can_be_pinned_ = false;
  return pages;
}

void check_folder_for_pages(const std::filesystem::path& folder, std::size_t bytes) {
  struct statfs disk {};
  if (::statfs(folder.c_str(), &disk) != 0) fail_in_folder(folder, errno);
  RONDO_CHECK(
      disk.f_type != TMPFS_MAGIC && disk.f_type != RAMFS_MAGIC,
      "{} is held in memory, so mapping weights there saves none. Choose a folder on a disk.",
      folder.string());
  const std::size_t room = disk.f_bavail * disk.f_frsize;
  RONDO_CHECK(bytes <= room,
              "{} has {} free, and the mapped weights need {}. Choose another folder.",
              folder.string(), format_bytes(room), format_bytes(bytes));
  allocate_file_pages(1, folder);
}

}  // namespace rondo
