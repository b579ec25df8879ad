#include "rondo/core/arena.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <array>
#include <vector>

namespace rondo {
namespace {

constexpr int kStreams = 3;
/// A position for each stream; 0 for none.
using Positions = std::array<std::uint64_t, kStreams>;

/// Streams that run only as far as a test says.
struct FakeStreams {
  class FakeEvent final : public Event::State {
   public:
    FakeEvent(const std::uint64_t& done, std::uint64_t position)
        : State(&done, position), done_(done) {}
    void synchronize() const override { ADD_FAILURE() << "an arena must not block"; }
    bool is_complete() const override { return done_ >= position(); }

   private:
    const std::uint64_t& done_;
  };

  Event record(int stream) {
    return Event(std::make_shared<FakeEvent>(done[stream], ++queued[stream]));
  }
  Positions pending(const EventSet& events) const {
    Positions positions{};
    for (const Event& event : events) {
      const auto stream = static_cast<const std::uint64_t*>(event.state()->timeline()) - &done[0];
      if (!event.is_complete()) positions[stream] = event.state()->position();
    }
    return positions;
  }

  Positions queued{};
  Positions done{};
};

/// An arena beside a plain record of each of its units: who has it, and what still uses it.
class CheckedArena {
 public:
  static constexpr std::size_t kUnits = 1024;

  void take(std::size_t bytes, End end) {
    const std::size_t units = std::max<std::size_t>((bytes + kAlignment - 1) / kAlignment, 1);
    const std::optional<std::size_t> first = nearest_gap(units, end);
    std::optional<Arena::Block> block = arena_.take(bytes, end);
    RC_ASSERT(block.has_value() == first.has_value());
    if (!block) return;
    RC_ASSERT(block->offset == *first * kAlignment);
    RC_ASSERT(block->bytes == units * kAlignment);
    Positions expected{};
    for (std::size_t unit = *first; unit < *first + units; ++unit) {
      for (int s = 0; s < kStreams; ++s) {
        if (used_[unit][s] > streams_.done[s]) expected[s] = std::max(expected[s], used_[unit][s]);
      }
      taken_[unit] = true;
    }
    RC_ASSERT(streams_.pending(block->in_use_until) == expected);
    RC_ASSERT(arena_.bytes_taken() == std::count(taken_.begin(), taken_.end(), true) * kAlignment);
    live_.push_back({block->offset, block->bytes, {}});
  }

  void give_back(std::size_t which, unsigned stream_mask) {
    if (live_.empty()) return;
    std::swap(live_[which % live_.size()], live_.back());
    Arena::Block& block = live_.back();
    for (int s = 0; s < kStreams; ++s) {
      if ((stream_mask >> s & 1) != 0) block.in_use_until.add(streams_.record(s));
    }
    for (std::size_t at = block.offset; at < block.offset + block.bytes; at += kAlignment) {
      taken_[at / kAlignment] = false;
      used_[at / kAlignment] = streams_.pending(block.in_use_until);
    }
    arena_.give_back(std::move(block));
    live_.pop_back();
  }

  void finish(int stream) { streams_.done[stream] = streams_.queued[stream]; }
  std::size_t live() const { return live_.size(); }

 private:
  std::optional<std::size_t> nearest_gap(std::size_t units, End end) const {
    for (std::size_t i = 0, run = 0; i < kUnits; ++i) {
      const std::size_t unit = end == End::low ? i : kUnits - 1 - i;
      run = taken_[unit] ? 0 : run + 1;
      if (run == units) return end == End::low ? unit + 1 - units : unit;
    }
    return std::nullopt;
  }

  FakeStreams streams_;
  Arena arena_{kUnits * kAlignment};
  std::vector<Arena::Block> live_;
  std::array<bool, kUnits> taken_{};
  std::array<Positions, kUnits> used_{};
};

TEST(Arena, BlocksNeverOverlapAndComeWithExactlyTheEventsOfTheirAddresses) {
  const auto property = [](const std::vector<std::uint32_t>& moves, bool starts_crowded) {
    CheckedArena arena;
    // Enough ranges for the arena to prune those whose events are complete.
    for (int i = 0; starts_crowded && i < 600; ++i) arena.take(1, End::low);
    for (unsigned i = 0; starts_crowded && i < 550; ++i) {
      arena.give_back(i * 7, i % 8);
      if (i % 100 == 0) arena.finish(0);
    }
    for (const std::uint32_t move : moves) {
      const std::uint32_t rest = move / 8;
      if (move % 8 < 4) {
        arena.take(rest % (move % 8 < 2 ? 2000 : 100000), move % 2 == 0 ? End::low : End::high);
      } else if (move % 8 < 7) {
        arena.give_back(rest / 8, rest % 8);
      } else {
        arena.finish(static_cast<int>(rest % kStreams));
      }
    }
    while (arena.live() > 0) arena.give_back(0, 1);
    arena.take(CheckedArena::kUnits * kAlignment, End::low);
  };
  rc::detail::TestParams params;
  params.seed = 1;
  params.maxSize = 200;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{}, params);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

TEST(Arena, CountsItsPeakAndItsReachWithTheGaps) {
  Arena arena(10 * kAlignment + 5);
  EXPECT_EQ(arena.capacity(), 10 * kAlignment);
  const auto first = arena.take(kAlignment, End::high);
  arena.take(1, End::high);
  arena.give_back(*first);
  EXPECT_EQ(arena.take(2 * kAlignment, End::high)->offset, 6 * kAlignment);
  EXPECT_EQ(arena.peak_bytes_taken(), 3 * kAlignment);
  EXPECT_EQ(arena.reach(), 4 * kAlignment);
  EXPECT_FALSE(arena.take(7 * kAlignment, End::low));
  EXPECT_FALSE(Arena(0).take(0, End::low));
}

TEST(EventSet, KeepsTheLatestEventOfEachStream) {
  FakeStreams streams;
  const Event early = streams.record(0);
  EventSet events;
  events.add(Event());
  EXPECT_TRUE(events.is_complete());
  events.add(streams.record(0));
  events.add(early);
  events.add(streams.record(2));
  EXPECT_EQ(streams.pending(events), (Positions{2, 0, 1}));
  streams.done = {2, 0, 0};
  EXPECT_FALSE(events.is_complete());
  streams.done = streams.queued;
  EXPECT_TRUE(events.is_complete());
}

}  // namespace
}  // namespace rondo
