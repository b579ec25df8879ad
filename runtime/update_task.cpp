#include "rondo/runtime/update_task.h"

#include <algorithm>
#include <cmath>

#include "rondo/runtime/hosts/exchange.h"

namespace rondo {
namespace {

constexpr const char* kTrack = "optimizer";

}  // namespace

Timeline& UpdateTask::book(const GatheredGradients& gradients, bool lags, bool is_timed) {
  Timeline& timeline = timelines_.emplace_back(is_timed);
  for (const auto& gathered : gradients) {
    Block& block = blocks_.emplace_back(Block{gathered, &timeline});
    block.booking = gathered->block->book_update(lags, block.done.get_future());
    const std::optional<LossScaler>& scaler = gathered->scaler;
    const auto is_it = [&](const Scaler& known) { return known.scaler == scaler; };
    if (scaler && std::none_of(scalers_.begin(), scalers_.end(), is_it))
      scalers_.push_back({*scaler, block.booking.scale, announce_step(*scaler, lags)});
  }
  return timeline;
}

double UpdateTask::own_loss() const {
  double loss = 0;
  for (const Block& block : blocks_) {
    for (const Future<double>& call : block.gathered->calls) loss += peek(call);
  }
  return loss;
}

StepResult UpdateTask::judge(double sum_of_squares, double loss) const {
  // A correction can leave a sum that should be 0 just below it. NaN stays NaN.
  const double norm = std::sqrt(std::abs(sum_of_squares));
  return {norm, !std::isfinite(norm + loss), blocks_.front().booking.scale.get()};
}

StepResult UpdateTask::weigh_gradients() const {
  const double loss = own_loss();  // waits for the calls
  double sum_of_squares = 0;
  for (const Block& block : blocks_) sum_of_squares += *block.gathered->sum_of_squares;
  return judge(sum_of_squares, loss);
}

StepResult UpdateTask::weigh_with_other_hosts() {
  std::vector<Exchange::Item> gradients;
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
    const GatheredGradient& gathered = *block->gathered;
    gradients.push_back({gathered.block.get(), block->booking.gradient, gathered.layer,
                         block->timeline, [&landed = gathered.landing->event()](bool waits) {
                           if (waits) landed.get().synchronize();
                           return is_ready(landed) && landed.get().is_complete();
                         }});
  }
  const double own_squares = exchange_->reduce(gradients);
  const std::vector<double> all =
      exchange_->cluster().sum({own_squares, own_loss()}, Channel::data);
  const double scale = blocks_.front().booking.scale.get();
  return judge(all[0] / (scale * scale), all[1]);
}

void UpdateTask::exchange() noexcept {
  auto released = blocks_.begin();
  std::exception_ptr error;
  std::optional<StepResult> verdict;
  try {
    weighed_.set_value(verdict.emplace(weigh_with_other_hosts()));
    std::vector<Exchange::Item> weights;
    for (Block& block : blocks_) {
      const auto is_updated = [&block](bool waits) {
        if (waits) block.is_updated.wait();
        return is_ready(block.is_updated);
      };
      weights.push_back({block.gathered->block.get(), block.booking.new_weights,
                         block.gathered->layer, block.timeline, is_updated,
                         [&] { released++->done.set_value(); }});
    }
    if (!verdict->skipped) exchange_->gather(weights);
  } catch (...) {
    error = std::current_exception();
    exchange_->cluster().fail(error);
    if (!verdict) weighed_.set_exception(error);
  }
  for (; released != blocks_.end(); ++released) {
    released->is_updated.wait();
    released->done.set_value();
  }
  error ? exchanged_.set_exception(error) : exchanged_.set_value();
}

void UpdateTask::tell_scalers(std::optional<bool> overflowed) {
  for (const Scaler& scaler : std::exchange(scalers_, {}))
    scaler.judge(scaler.used.get(), overflowed);
}

BlockUpdate UpdateTask::open(const Block& block, double clip) {
  const ParameterBlock::UpdateBooking& booking = block.booking;
  booking.after.wait();
  return {*block.gathered->block, booking.weights, booking.gradient,
          static_cast<float>(clip / booking.scale.get()), booking.new_weights};
}

void UpdateTask::apply(const Block& block, double clip) {
  const BlockUpdate update = open(block, clip);
  const int layer = block.gathered->layer;
  HostStream stream;
  const Timeline::Span span(*block.timeline, stream, kTrack, Activity::update, layer, -1,
                            update.weights.bytes());
  try {
    update_->apply(update);
  } catch (...) {
    std::rethrow_exception(locate(std::current_exception(), {"updating it", layer}));
  }
}

void UpdateTask::run() noexcept {
  StepResult outcome;
  auto block = blocks_.begin();
  const auto release = [&](Block& each) {
    (exchange_ != nullptr ? each.updated : each.done).set_value();
  };
  std::exception_ptr error;
  try {
    outcome = exchange_ != nullptr ? verdict_.get() : weigh_gradients();
    tell_scalers(!std::isfinite(outcome.grad_norm));
    // In the order in which the next step needs them: for its forward pass, or here its backward.
    // Hosts must agree on the order, and may differ in that.
    if (exchange_ == nullptr && std::any_of(blocks_.begin(), blocks_.end(), [](const Block& each) {
          return each.booking.holds_up_gradient;
        })) {
      std::reverse(blocks_.begin(), blocks_.end());
    }
    if (!outcome.skipped) {
      for (Block& each : blocks_) update_->prepare(*each.gathered->block);
      // As torch.nn.utils.clip_grad_norm_.
      const double clip =
          clip_norm_ > 0 ? std::min(1.0, clip_norm_ / (outcome.grad_norm + 1e-6)) : 1.0;
      for (; block != blocks_.end(); ++block) {
        apply(*block, clip);
        release(*block);
      }
    }
  } catch (...) {
    error = std::current_exception();
    tell_scalers(std::nullopt);
    if (exchange_ != nullptr) exchange_->cluster().fail(error);
  }
  for (; block != blocks_.end(); ++block) {
    open(*block, 0).keep(0, block->gathered->block->elements());
    release(*block);
  }
  if (exchange_ != nullptr) {
    const std::exception_ptr of_exchange = error_in(is_exchanged_.share());
    if (!error) error = of_exchange;
  }
  error ? promise_.set_exception(error) : promise_.set_value(outcome);
}

}  // namespace rondo
