#pragma once

#include <cstddef>
#include <map>
#include <optional>

#include "rondo/core/event.h"

namespace rondo {

/// Every block starts at a multiple of this, so that alignment never selects another algorithm.
constexpr std::size_t kAlignment = 256;

constexpr std::size_t aligned_size(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

/// The end of an arena that a block is placed nearest to. Things with different lifetimes go to
/// different ends, and leave one unbroken range between them.
enum class End { low, high };

constexpr End opposite(End end) { return end == End::low ? End::high : End::low; }

/// Places blocks in a range of addresses, first fit. A block may be given back while streams still
/// use it; whoever gets those addresses next also gets the events to wait for. Placement never
/// looks at what has completed, so whether a block fits does not depend on timing. Not thread-safe.
class Arena {
 public:
  struct Block {
    std::size_t offset;
    std::size_t bytes;
    EventSet in_use_until;
  };

  explicit Arena(std::size_t capacity);

  std::optional<Block> take(std::size_t bytes, End end);
  void give_back(Block block);

  std::size_t capacity() const { return capacity_; }
  std::size_t bytes_taken() const { return taken_; }
  std::size_t peak_bytes_taken() const { return peak_; }
  /// The furthest that any block has reached from its end: the peak with the gaps counted.
  std::size_t reach() const { return reach_; }

 private:
  EventSet take_events(std::size_t offset, std::size_t bytes);

  std::size_t capacity_;
  std::size_t taken_ = 0;
  std::size_t peak_ = 0;
  std::size_t reach_ = 0;
  std::map<std::size_t, std::size_t> free_;  // offset to size; neighbours are merged
  // Kept apart from free_, since merging would make a block wait for its neighbours' events.
  std::map<std::size_t, Block> busy_;
  std::size_t prune_at_;
};

}  // namespace rondo
