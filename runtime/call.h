#pragma once

#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "rondo/core/random.h"
#include "rondo/core/sparse_gradient.h"
#include "rondo/optim/loss_scale.h"
#include "rondo/runtime/buffer_relay.h"
#include "rondo/runtime/failure.h"
#include "rondo/runtime/layer_list.h"
#include "rondo/runtime/mailbox.h"
#include "rondo/runtime/schedule.h"
#include "rondo/runtime/timeline.h"

namespace rondo {

/// What a visit hands in for one layer's use of one block. It is valid once the call has ended.
struct GradientShare {
  /// If the share was written straight to the block's gradient: its sum of squares, in fp64.
  Tensor sum_of_squares;
  /// Otherwise the share itself, in one of two forms.
  Tensor dense;
  SparseGradient sparse;
};

/// Tells, as early as can be, of the event after which a call no longer writes a gradient.
class Landing {
 public:
  /// Only the first counts.
  void announce(const Event& event) {
    std::call_once(once_, [&] { promise_.set_value(event); });
  }
  const std::shared_future<Event>& event() const { return event_; }

 private:
  std::once_flag once_;
  std::promise<Event> promise_;
  std::shared_future<Event> event_ = promise_.get_future();
};

/// The arrays of one block that a call uses.
struct BlockBooking {
  ParameterBlock::WeightsBooking weights;
  /// The rest is for a call that makes the block's gradient.
  ParameterBlock::GradientBooking gradient;
  /// Of the unscaled gradient. Each call that adds to it sets this as it ends.
  std::shared_ptr<double> sum_of_squares;
  /// Null unless the gradient goes on to other hosts.
  std::shared_ptr<Landing> landing;
};

/// The stages of a schedule that a call runs. A joined forward call has a backward call later.
enum class Part { whole, forward, backward };

/// What a call is to do. The two parts of a joined call have the same.
struct Order {
  LayerList layers;
  Schedule schedule;
  int micro_batches = 0;
  RandomKey random_key;
  bool returns_outputs = false;
  Mailbox mailbox;

  int rounds() const { return (micro_batches + schedule.round_size - 1) / schedule.round_size; }
  /// The boundary after the last layer that is not the loss.
  int output_boundary() const { return layers.size() - (layers.layers.back().loss ? 1 : 0); }
};

/// How a call makes its gradients.
struct GradientTerms {
  GradientScale scale;
  /// Whose scale that is, if anyone's. The step tells it how the gradients came out.
  std::optional<LossScaler> scaler;
  /// More calls will add to the gradients before a step.
  bool accumulates = false;

  static GradientTerms next_of(const std::optional<LossScaler>& scaler) {
    return {scaler ? next_scale(*scaler) : ready_future(1.0F), scaler};
  }
};

/// One run of some micro-batches through a plan: all that its visits share. Thread-safe, once it
/// has started.
class Call {
 public:
  /// Its results. Those that it does not have are null.
  struct Results {
    /// 0 if there is no loss.
    Future<double> loss;
    std::shared_ptr<Outlet> outputs;
    std::shared_ptr<Outlet> input_gradient;
    /// A ReportingLoss's, of one micro-batch after another. Valid once the loss is.
    std::shared_ptr<std::vector<float>> figures = std::make_shared<std::vector<float>>();
  };

  Call(std::shared_ptr<Order> order, Part part, GradientTerms terms, HostPool& pool, bool is_timed);

  const Order& order() const { return *order_; }
  std::shared_ptr<const Order> shared_order() const { return order_; }
  const LayerList& layers() const { return order_->layers; }
  /// Those of one round.
  const std::vector<Stage>& stages() const { return stages_; }
  bool makes_gradients() const { return part_ != Part::forward && is_trained(); }
  const GradientTerms& terms() const { return terms_; }
  const GradientScale& scale() const { return terms_.scale; }
  const Results& results() const { return results_; }
  /// Ready once the call no longer uses what it has booked.
  const Signal& done() const { return done_; }
  HostPool& pool() const { return pool_; }
  Timeline& timeline() { return timeline_; }

  /// Filled in before the call starts.
  std::unordered_map<const ParameterBlock*, BlockBooking> bookings;
  /// For each layer, one for each of its buffers. A backward call has none.
  std::vector<std::vector<std::shared_ptr<BufferRelay>>> relays;

  const BlockBooking& booking(const BlockUse& use) const { return bookings.at(use.block.get()); }
  /// Written by the visits that run the layer backwards, one round after another.
  GradientShare& share(int layer, std::size_t block) { return shares_[layer][block]; }

  bool is_recomputed(int layer) const { return is_recomputed_[layer]; }
  /// Whether anyone will take that cargo, beside the `handed` visits that get it on the device.
  bool is_wanted(Cargo cargo, int place, int handed = 0) const;
  void put(const Mailbox::Address& address, const Parcel& parcel, int handed = 0);
  /// Blocks. Throws Mailbox::Abandoned.
  Parcel take(const Mailbox::Address& address) { return order_->mailbox.take(address); }

  /// The first error is the call's. Its visits, and the calls that it feeds, give up.
  void fail(const std::exception_ptr& error);
  /// Every visit reports once, with the events that end its work and where that work ends.
  void end_visit(int round, const EventSet& done, const Whereabouts& last);
  /// Blocks until the visits of `round` have reported.
  void wait_for_round(int round);
  /// Blocks until no device works on the call any more, and then settles its results.
  void finish() noexcept;
  /// In place of starting it: releases what it has booked. The caller is thrown the error.
  void abandon(const std::exception_ptr& error) noexcept;

 private:
  bool is_trained() const { return layers().first_trained < layers().size(); }
  int readers(Cargo cargo, int place) const;
  Outlet* outlet(Cargo cargo, int place) const;
  void wait_for_devices();
  double add_losses();
  void end_relays(bool succeeded);
  void settle(double loss, const std::exception_ptr& error);

  std::shared_ptr<Order> order_;
  Part part_;
  GradientTerms terms_;
  HostPool& pool_;
  Timeline timeline_;
  std::vector<Stage> stages_;
  std::vector<int> activation_readers_;
  std::vector<bool> is_recomputed_;
  std::vector<std::vector<GradientShare>> shares_;
  std::promise<double> loss_;
  Results results_;
  std::promise<void> done_promise_;
  Signal done_ = done_promise_.get_future();

  std::mutex mutex_;
  std::condition_variable visit_ended_;
  std::vector<std::size_t> visits_left_;  // for each round
  std::vector<std::pair<EventSet, Whereabouts>> ends_;
};

}  // namespace rondo
