#include "rondo/core/host_pool.h"

#include <algorithm>

namespace rondo {
namespace {

constexpr std::size_t kMinSlab = std::size_t{1} << 20;

}  // namespace

HostPool::Slab& HostPool::add_slab(std::size_t bytes) {
  // Growing by a share of the whole keeps the number of slabs small.
  bytes = aligned_size(std::max({bytes, kMinSlab, size_ / 8}));
  std::shared_ptr<Storage> pages = allocate_host_pages(bytes);
  pin(*pages);
  size_ += bytes;
  return slabs_.emplace_back(Slab{std::move(pages), Arena(bytes)});
}

void HostPool::reserve(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > size_) add_slab(bytes - size_);
}

std::shared_ptr<Storage> HostPool::allocate(std::size_t bytes, Stream& stream) {
  std::optional<Arena::Block> block;
  Slab* home = nullptr;
  {
    const std::lock_guard lock(mutex_);
    for (auto slab = slabs_.begin(); !block; ++slab) {
      if (slab == slabs_.end()) {
        add_slab(bytes);
        slab = std::prev(slabs_.end());
      }
      home = &*slab;
      block = home->arena.take(bytes, End::low);
    }
  }
  auto storage = std::make_shared<Storage>(home->pages->data() + block->offset, bytes, nullptr,
                                           [self = shared_from_this(), home, offset = block->offset,
                                            size = block->bytes](const EventSet& events) {
                                             for (const Event& event : events)
                                               home->pages->used_until(event);
                                             const std::lock_guard lock(self->mutex_);
                                             home->arena.give_back({offset, size, events});
                                           });
  for (const Event& event : block->in_use_until) storage->used_until(event);
  stream.wait_all(block->in_use_until);
  return storage;
}

void HostPool::pin(Storage& storage) {
  if (!storage.pin(*device_)) refused_ = true;
}

std::size_t HostPool::size() const {
  const std::lock_guard lock(mutex_);
  return size_;
}

}  // namespace rondo
