#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "rondo/optim/loss_scale.h"
#include "rondo/optim/update.h"
#include "rondo/runtime/pending_gradients.h"
#include "rondo/runtime/pipeline.h"

namespace rondo {

class Exchange;

/// One step. The caller's thread books it, and the update thread runs it. Each block's weights are
/// released to later calls as soon as they are written, or known to stay as they are.
class UpdateTask {
 public:
  /// `exchange` is null on one host.
  UpdateTask(std::shared_ptr<Update> update, double clip_norm, Exchange* exchange)
      : update_(std::move(update)), clip_norm_(clip_norm), exchange_(exchange) {}

  /// Adds one pipeline's gradients. See ParameterBlock::book_update for `lags`. Returns the
  /// timeline of their update, which lives as long as the task.
  Timeline& book(const GatheredGradients& gradients, bool lags, bool is_timed);

  const Future<StepResult>& result() const { return result_; }

  void run() noexcept;
  /// For the exchange's thread, beside `run`: sums the gradients before it, and gathers each
  /// block's weights behind it.
  void exchange() noexcept;

 private:
  struct Block {
    std::shared_ptr<GatheredGradient> gathered;
    Timeline* timeline;
    std::promise<void> done;
    ParameterBlock::UpdateBooking booking;
    /// This host's part has been written. The other hosts' parts follow before `done`.
    std::promise<void> updated;
    Signal is_updated = updated.get_future();
  };
  struct Scaler {
    LossScaler scaler;
    GradientScale used;
    StepVerdict judge;
  };

  double own_loss() const;
  StepResult judge(double sum_of_squares, double loss) const;
  StepResult weigh_gradients() const;
  StepResult weigh_with_other_hosts();
  void tell_scalers(std::optional<bool> overflowed);
  /// Waits until the block may be written.
  static BlockUpdate open(const Block& block, double clip);
  void apply(const Block& block, double clip);

  std::shared_ptr<Update> update_;
  double clip_norm_;
  Exchange* exchange_;
  std::promise<StepResult> weighed_;
  std::promise<void> exchanged_;
  std::future<StepResult> verdict_ = weighed_.get_future();
  std::future<void> is_exchanged_ = exchanged_.get_future();
  std::deque<Timeline> timelines_;
  std::vector<Block> blocks_;
  std::vector<Scaler> scalers_;
  std::promise<StepResult> promise_;
  Future<StepResult> result_{promise_.get_future()};
};

}  // namespace rondo
