#pragma once

#include <functional>
#include <vector>

#include "rondo/runtime/pipeline.h"

namespace rondo {

/// Seconds on the clock of Timing.
struct Interval {
  double begin = 0;
  double end = 0;
};

/// What went on from the end of one update to the end of the next. Some of it reaches beyond.
struct StepSample {
  std::int64_t step = 0;
  Interval time;
  std::vector<Timing> timings;
  /// Of all devices, since one may have done nothing.
  std::vector<std::string> compute_tracks;
  /// The times spent on making batches.
  std::vector<Interval> batches;
};

/// Times the 2nd, 13th, 103rd... step, as it runs among its neighbours. All others run untimed.
class StepSampler {
 public:
  using Sink = std::function<void(const StepSample&)>;

  /// With no sink, it does nothing.
  StepSampler(Pipeline& pipeline, std::int64_t first_step, std::int64_t last_step, Sink sink);

  void before_queueing(std::int64_t step);
  void add_batch(Interval time);
  /// Takes the pipeline's timings, and returns them too.
  std::vector<Timing> take_timings();
  void after_step(std::int64_t step, Interval time);

 private:
  void aim_at(std::int64_t nth);

  Pipeline& pipeline_;
  std::int64_t first_step_;
  std::int64_t last_step_;
  Sink sink_;
  std::int64_t nth_ = 0;
  bool is_on_ = false;
  StepSample sample_;
};

}  // namespace rondo
