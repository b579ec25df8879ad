#pragma once

#include <functional>
#include <utility>

#include "rondo/tools/train/trainer.h"

namespace rondo {

/// A job's `should_stop`, whose first yes is final.
class Stop {
 public:
  explicit Stop(std::function<bool()> should_stop) : should_stop_(std::move(should_stop)) {}

  bool is_wanted() { return is_wanted_ = is_wanted_ || (should_stop_ && should_stop_()); }
  void throw_if_wanted() {
    if (is_wanted()) throw Cancelled("cancelled");
  }

  /// Returns `action(log)`, whose downloads end with Cancelled once a stop is wanted. What they
  /// have fetched stays in the cache, and a later one resumes there.
  template <class Action>
  auto while_downloading(const Log& log, const Action& action) {
    Log watched = log;
    watched.download = [&](std::string_view file, std::uint64_t done, std::uint64_t total) {
      if (log.download) log.download(file, done, total);
      if (is_wanted()) throw Interruption();
    };
    try {
      return action(watched);
    } catch (const Interruption&) {
      throw Cancelled("cancelled");
    }
  }

 private:
  /// No Error, which the hub's code would take for a failure to reword or to work round.
  struct Interruption {};

  std::function<bool()> should_stop_;
  bool is_wanted_ = false;
};

}  // namespace rondo
