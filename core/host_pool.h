#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "rondo/core/device.h"

namespace rondo {

/// Host memory for tensors in transit, in slabs of the size asked for. Slabs stay until the
/// pool goes. Thread-safe.
///
/// Any thread may drop a piece, so streams are not tracked: tell its storage of each copy with
/// `used_until`. A piece is handed out again only once those copies are done. Waiting for them on a
/// stream instead would tie together devices that have nothing to do with each other.
class HostPool final : public Allocator, public std::enable_shared_from_this<HostPool> {
 public:
  /// Slabs are pinned as `device.pinning()` allows, for it and those like it. Create with
  /// make_shared.
  explicit HostPool(std::shared_ptr<Device> device) : device_(std::move(device)) {}
  ~HostPool() override;

  /// Grows the pool to `bytes` in all, so that later allocations need not.
  void reserve(std::size_t bytes);
  /// Ready for any stream. Grows the pool if no slab has room.
  std::shared_ptr<Storage> allocate(std::size_t bytes, End end);
  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& /*stream*/) override {
    return allocate(bytes, End::low);
  }
  /// Frees the dropped pieces whose copies are done. Otherwise that waits until the pool is full.
  void reclaim();

  /// Pins memory that is not the pool's, if that is allowed. Copies work either way.
  void pin(Storage& storage) { storage.pin(*device_); }
  /// Says once that pinning was refused. Otherwise empty.
  std::string take_warning() { return device_->pinning().take_warning(); }
  std::size_t size() const;

 private:
  struct Slab {
    std::shared_ptr<Storage> pages;
    Arena arena;
  };
  struct Piece {
    Slab* slab;
    Arena::Block block;
  };

  void add_slab(std::size_t bytes);
  std::optional<Piece> take(std::size_t bytes, End end);
  void free_finished_pieces();

  std::shared_ptr<Device> device_;
  mutable std::mutex mutex_;
  std::deque<Slab> slabs_;
  std::vector<Piece> dropped_;
  std::size_t size_ = 0;
};

}  // namespace rondo
