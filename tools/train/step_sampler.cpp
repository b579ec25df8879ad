#include "rondo/tools/train/step_sampler.h"

#include <algorithm>

#include "rondo/runtime/scheduler.h"

namespace rondo {

StepSampler::StepSampler(Pipeline& pipeline, std::int64_t first_step, std::int64_t last_step,
                         Sink sink)
    : pipeline_(pipeline), first_step_(first_step), last_step_(last_step), sink_(std::move(sink)) {
  aim_at(2);
}

// The last step has no successor to overlap with, so it is not typical. Nor are those after
// which the run evaluates or saves, which have round numbers.
void StepSampler::aim_at(std::int64_t nth) {
  const std::int64_t done = sample_.step;
  const std::int64_t last = last_step_ - (last_step_ - first_step_ >= 2 ? 1 : 0);
  nth_ = nth;
  sample_ = {std::min(nth < 10 ? first_step_ + 1 : first_step_ + nth + 2, last)};
  if (sample_.step <= done) sink_ = {};
}

void StepSampler::before_queueing(std::int64_t step) {
  if (sink_ && step >= sample_.step - 1) scheduler_of(pipeline_).sample_timings(is_on_ = true);
}

void StepSampler::add_batch(Interval time) {
  if (is_on_) sample_.batches.push_back(time);
}

std::vector<Timing> StepSampler::take_timings() {
  std::vector<Timing> timings = pipeline_.take_timings();
  if (is_on_) sample_.timings.insert(sample_.timings.end(), timings.begin(), timings.end());
  return timings;
}

void StepSampler::after_step(std::int64_t step, Interval time) {
  if (!is_on_) return;
  if (step == sample_.step) sample_.time = time;
  if (step <= sample_.step && step < last_step_) return;
  if (step == last_step_) pipeline_.synchronize();
  take_timings();
  for (const DeviceWorker& device : scheduler_of(pipeline_).workers().controllers())
    sample_.compute_tracks.push_back(device.lanes().compute_track);
  sink_(sample_);
  scheduler_of(pipeline_).sample_timings(is_on_ = false);
  aim_at(nth_ < 10 ? 10 : 10 * nth_);
  // One so near has begun without being timed.
  if (sample_.step <= step + 2) sink_ = {};
}

}  // namespace rondo
