#pragma once

#include <cstdint>

namespace rondo {

enum class Decay { constant, linear, cosine };

/// A learning rate that rises in a line from 0 to `lr` over `warmup_steps`, and then decays to
/// reach 0 at `total_steps`, as in transformers. A constant one has no use for `total_steps`.
struct LrSchedule {
  double lr = 0;
  Decay decay = Decay::constant;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;

  /// The rate of `step`, counted from 0. A rate that has decayed to 0 stays there.
  double at(std::int64_t step) const;
};

}  // namespace rondo
