#include "rondo/core/pinning.h"

#include <algorithm>
#include <utility>

#include "rondo/core/check.h"

namespace rondo {
namespace {

// Half of a ring is one chunk: 2 MiB takes long enough to hide the calls that queue it.
constexpr std::size_t kLargestRing = std::size_t{4} << 20;
constexpr std::size_t kSmallestRing = std::size_t{8} << 10;

}  // namespace

std::size_t Pinning::ring_bytes() const {
  if (options_.streams == 0) return 0;
  if (options_.limit == 0) return kLargestRing;
  const std::size_t share = options_.limit / 2 / options_.streams;
  return std::clamp(share / kSmallestRing * kSmallestRing, kSmallestRing, kLargestRing);
}

std::shared_ptr<void> Pinning::pin(Method method, std::size_t bytes,
                                   const std::function<std::shared_ptr<void>()>& ask_system) {
  std::unique_lock lock(mutex_);
  bool& is_refused = method_is_refused_[static_cast<int>(method)];
  if (is_refused) return nullptr;
  if (options_.limit != 0 && bytes > options_.limit - pinned_bytes_) {
    last_refusal_ = fmt::format("the limit of {} on pinned host memory has no room for {} more",
                                format_bytes(options_.limit), format_bytes(bytes));
    return nullptr;
  }
  std::shared_ptr<void> pinned = ask_system();
  if (!pinned) {
    is_refused = true;
    last_refusal_ = fmt::format("the system refused to pin {} of host memory, with {} pinned",
                                format_bytes(bytes), format_bytes(pinned_bytes_));
    return nullptr;
  }
  pinned_bytes_ += bytes;
  lock.unlock();
  void* data = pinned.get();
  return {data, [self = shared_from_this(), pinned = std::move(pinned), bytes](void*) mutable {
            pinned.reset();
            const std::lock_guard guard(self->mutex_);
            self->pinned_bytes_ -= bytes;
          }};
}

void Pinning::note_unpinned(bool is_ring) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(has_warning_, true)) return;
  warning_ = fmt::format("{}. {} Results are the same.", last_refusal_,
                         is_ring ? "Not even a staging ring is pinned, so copies will not overlap "
                                   "with computation."
                                 : "What is not pinned passes through a staging ring, which is "
                                   "slower.");
}

std::size_t Pinning::pinned_bytes() const {
  const std::lock_guard lock(mutex_);
  return pinned_bytes_;
}

std::string Pinning::take_warning() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warning_, {});
}

}  // namespace rondo
