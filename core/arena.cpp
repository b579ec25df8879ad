#include "rondo/core/arena.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

constexpr std::size_t kMinRangesToPrune = 256;

}  // namespace

Arena::Arena(std::size_t capacity)
    : capacity_(capacity / kAlignment * kAlignment), prune_at_(kMinRangesToPrune) {
  free_.emplace(0, capacity_);
}

std::optional<Arena::Block> Arena::take(std::size_t bytes, End end) {
  bytes = aligned_size(std::max<std::size_t>(bytes, 1));
  const auto fits = [&](const auto& range) { return range.second >= bytes; };
  auto range = free_.end();
  if (end == End::low) {
    range = std::find_if(free_.begin(), free_.end(), fits);
  } else if (auto last = std::find_if(free_.rbegin(), free_.rend(), fits); last != free_.rend()) {
    range = std::prev(last.base());
  }
  if (range == free_.end()) return std::nullopt;

  const std::size_t start = range->first;
  const std::size_t left = range->second - bytes;
  free_.erase(range);
  if (left > 0) free_.emplace(end == End::low ? start + bytes : start, left);
  const std::size_t offset = end == End::low ? start : start + left;

  taken_ += bytes;
  peak_ = std::max(peak_, taken_);
  reach_ = std::max(reach_, end == End::low ? offset + bytes : capacity_ - offset);
  return Block{offset, bytes, take_events(offset, bytes)};
}

EventSet Arena::take_events(std::size_t offset, std::size_t bytes) {
  const std::size_t limit = offset + bytes;
  EventSet events;
  auto next = busy_.lower_bound(offset);
  if (next != busy_.begin()) {
    const Block& before = std::prev(next)->second;
    if (before.offset + before.bytes > offset) --next;
  }
  while (next != busy_.end() && next->first < limit) {
    const Block old = std::move(next->second);
    next = busy_.erase(next);
    events.add(old.in_use_until);
    if (old.offset < offset) {
      busy_.emplace(old.offset, Block{old.offset, offset - old.offset, old.in_use_until});
    }
    if (const std::size_t old_limit = old.offset + old.bytes; old_limit > limit) {
      busy_.emplace(limit, Block{limit, old_limit - limit, old.in_use_until});
    }
  }
  return events;
}

void Arena::give_back(Block block) {
  taken_ -= block.bytes;
  auto range = free_.emplace(block.offset, block.bytes).first;
  if (auto after = std::next(range);
      after != free_.end() && after->first == range->first + range->second) {
    range->second += after->second;
    free_.erase(after);
  }
  if (range != free_.begin()) {
    if (auto before = std::prev(range); before->first + before->second == range->first) {
      before->second += range->second;
      free_.erase(range);
    }
  }

  if (block.in_use_until.empty()) return;
  if (busy_.size() >= prune_at_) {
    std::erase_if(busy_, [](const auto& entry) { return entry.second.in_use_until.is_complete(); });
    prune_at_ = std::max(kMinRangesToPrune, 2 * busy_.size());
  }
  const std::size_t offset = block.offset;
  busy_.emplace(offset, std::move(block));
}

}  // namespace rondo
