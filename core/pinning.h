#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "rondo/core/host_memory.h"

namespace rondo {

struct PinningOptions {
  HostMemory mode = HostMemory::automatic;
  /// In bytes, rings included. 0 leaves it to the system.
  std::size_t limit = 0;
  /// How many streams the rings are sized for. With 0 there are no rings.
  std::size_t streams = 0;
};

/// The account of pinned host memory that a runtime's devices share: what may be pinned, how much
/// is, and what was refused. Thread-safe; create with make_shared.
class Pinning : public std::enable_shared_from_this<Pinning> {
 public:
  enum class Method { registering, allocating };

  explicit Pinning(const PinningOptions& options = {}) : options_(options) {}

  HostMemory mode() const { return options_.mode; }
  /// Of each stream's ring. Together they take at most half of the limit, unless it is tiny.
  std::size_t ring_bytes() const;

  /// Calls `ask_system`, which pins `bytes` until its result is dropped, or returns null. The
  /// result is the same, or null with no call if it would pass the limit. A method that the system
  /// has refused is not tried again: failing is slow, and the driver needs what is left.
  std::shared_ptr<void> pin(Method method, std::size_t bytes,
                            const std::function<std::shared_ptr<void>()>& ask_system);
  /// Tells of memory that no method could pin, or of a stream that got no ring.
  void note_unpinned(bool is_ring);

  std::size_t pinned_bytes() const;
  /// What was refused and what follows, once. Otherwise empty.
  std::string take_warning();

 private:
  const PinningOptions options_;
  mutable std::mutex mutex_;
  std::size_t pinned_bytes_ = 0;
  bool method_is_refused_[2] = {};
  std::string last_refusal_;
  bool has_warning_ = false;
  std::string warning_;
};

}  // namespace rondo
