#pragma once

#include <chrono>
#include <future>

#include "rondo/runtime/snapshot.h"
#include "rondo/tools/train/checkpoint.h"
#include "rondo/tools/train/run.h"
#include "rondo/tools/train/run_folder.h"

namespace rondo {

/// What a run will write.
struct DiskNeeds {
  std::uint64_t model = 0;
  std::uint64_t checkpoint = 0;
};

/// Throws unless the model and the checkpoints that were asked for will fit, from `step` on. If
/// only the timed ones will not, it warns.
void check_disk(const DiskNeeds& needs, const TrainOptions& options, std::int64_t step,
                std::int64_t total_steps, const Log& log);

/// Writes a run's checkpoints beside its training, one at a time, and removes those that are not
/// to be kept. A save that fails is a warning, and changes no other checkpoint. All of this is for
/// the run's thread, and every host makes the same calls.
class Saver {
 public:
  enum class Reason {
    /// --save-every, or the last step. Without --keep, these all stay.
    step,
    time,
    best,
    stop,
    /// The state may be of little use, so it displaces no other.
    divergence,
  };

  Saver(const Run& run, const TrainingState& state, const DiskNeeds& needs, RunFolder& folder,
        const TrainOptions& options, const Log& log, std::int64_t first_step);

  /// Whether the flags ask for a save after that step, and which of them does.
  std::optional<Reason> reason_for(std::int64_t step, std::optional<double> eval_loss);

  /// Once `step` is the last that has been queued. It first waits for the save before.
  void begin(std::int64_t step, Reason reason);
  bool has_begun() const { return progress_.has_value(); }
  /// Once that step has ended. The files go on being written.
  void complete(const Progress& progress);
  /// Both, after the step has ended, unless it is saved already.
  void save(const Progress& progress, Reason reason);

  /// Reports a save that has ended; with `waits`, any.
  void collect(bool waits);
  /// The step of the newest that is known to be on the disk, or 0.
  std::int64_t saved_step() const { return saved_step_; }

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Reason> own_reason_for(std::int64_t step, std::optional<double> eval_loss);
  void check_room(std::int64_t step, Reason reason) const;
  /// Throws unless the checkpoint is in its place. Returns what went wrong after that.
  std::string write(std::unique_ptr<Snapshot> snapshot, std::int64_t step, Reason reason,
                    std::future<Json> progress) const;
  Json record_of(Reason reason, const Json& progress, const Json& snapshot) const;
  void prune() const;

  const Run& run_;
  const TrainingState& state_;
  DiskNeeds needs_;
  RunFolder& folder_;
  const TrainOptions& options_;
  const Log& log_;
  std::int64_t saved_step_;
  std::int64_t saving_step_ = 0;
  Clock::time_point last_save_ = Clock::now();
  std::future<std::string> saving_;
  /// After `saving_`, whose end waits for a thread that waits for this.
  std::optional<std::promise<Json>> progress_;
};

}  // namespace rondo
