#include "rondo/runtime/call.h"

#include "rondo/runtime/gradient_shares.h"

namespace rondo {

Call::Call(std::shared_ptr<Order> order, Part part, GradientTerms terms, HostPool& pool,
           bool is_timed)
    : order_(std::move(order)),
      part_(part),
      terms_(std::move(terms)),
      pool_(pool),
      timeline_(is_timed),
      activation_readers_(layers().size() + 1),
      is_recomputed_(layers().size()),
      results_{Future<double>(loss_.get_future())} {
  for (const Stage& stage : order_->schedule.stages) {
    const bool is_backward = stage.kind == StageKind::backward;
    if (part == Part::whole || is_backward == (part == Part::backward)) stages_.push_back(stage);
    for (int layer = stage.begin; layer < (is_backward ? stage.end : stage.begin + 1); ++layer) {
      ++activation_readers_[layer];
      if (is_backward) is_recomputed_[layer] = true;
    }
  }
  // The caller reads the losses from the mailbox, and outputs from their outlet.
  activation_readers_.back() = layers().layers.back().loss ? 1 : 0;
  visits_left_.assign(order_->rounds(), stages_.size());
  for (const ListedLayer& layer : layers().layers) shares_.emplace_back(layer.blocks.size());
  const auto new_outlet = [&] { return std::make_shared<Outlet>(order_->micro_batches); };
  if (order_->returns_outputs && part != Part::backward) results_.outputs = new_outlet();
  if (layers().input_needs_gradient && part != Part::forward)
    results_.input_gradient = new_outlet();
}

int Call::readers(Cargo cargo, int place) const {
  if (cargo == Cargo::activation) return activation_readers_[place];
  return cargo == Cargo::gradient && place <= layers().first_trained ? 0 : 1;
}

Outlet* Call::outlet(Cargo cargo, int place) const {
  if (cargo == Cargo::activation && place == order_->output_boundary())
    return results_.outputs.get();
  return cargo == Cargo::gradient && place == 0 ? results_.input_gradient.get() : nullptr;
}

bool Call::is_wanted(Cargo cargo, int place, int handed) const {
  return readers(cargo, place) > handed || outlet(cargo, place) != nullptr;
}

void Call::put(const Mailbox::Address& address, const Parcel& parcel, int handed) {
  if (Outlet* result = outlet(address.cargo, address.place)) result->put(address.index, parcel);
  order_->mailbox.put(address, parcel, readers(address.cargo, address.place) - handed);
}

void Call::fail(const std::exception_ptr& error) {
  order_->mailbox.fail(error);
  for (Outlet* result : {results_.outputs.get(), results_.input_gradient.get()}) {
    if (result != nullptr) result->fail(order_->mailbox.error());
  }
}

void Call::end_visit(int round, const EventSet& done, const Whereabouts& last) {
  const std::lock_guard lock(mutex_);
  ends_.emplace_back(done, last);
  --visits_left_[round];
  visit_ended_.notify_all();
}

void Call::wait_for_round(int round) {
  std::unique_lock lock(mutex_);
  visit_ended_.wait(lock, [&] { return visits_left_[round] == 0; });
}

void Call::wait_for_devices() {
  for (int round = 0; round < order_->rounds(); ++round) wait_for_round(round);
  for (const auto& [events, last] : ends_) {
    for (const Event& event : events) {  // every stream, even if one has failed
      try {
        event.synchronize();
      } catch (...) {
        fail(locate(std::current_exception(), last));
      }
    }
  }
}

double Call::add_losses() {
  double sum = 0;
  for (int index = 0; layers().layers.back().loss && index < order_->micro_batches; ++index) {
    const std::vector<Tensor> results =
        tensors_of(take({Cargo::activation, layers().size(), index}).value);
    sum += results.front().elements<float>()[0];
    if (results.size() > 1)
      std::ranges::copy(results[1].elements<float>(), std::back_inserter(*results_.figures));
  }
  return sum;
}

void Call::end_relays(bool succeeded) {
  for (const auto& of_layer : relays) {
    for (const auto& relay : of_layer) relay->end(succeeded);
  }
}

void Call::settle(double loss, const std::exception_ptr& error) {
  if (error) {
    fail(error);
    end_relays(false);
  }
  for (const auto& [block, booking] : bookings) {
    if (booking.landing) booking.landing->announce({});
  }
  done_promise_.set_value();
  error ? loss_.set_exception(order_->mailbox.error()) : loss_.set_value(loss);
  for (const std::shared_ptr<Outlet>* result : {&results_.outputs, &results_.input_gradient}) {
    if (*result) (*result)->close(result->use_count() > 1);
  }
}

void Call::finish() noexcept {
  double loss = 0;
  std::exception_ptr error;
  try {
    wait_for_devices();
    if (const std::exception_ptr first = order_->mailbox.error()) std::rethrow_exception(first);
    loss = add_losses();
    if (makes_gradients()) combine_gradient_shares(*this);
    end_relays(true);
  } catch (...) {
    error = locate(std::current_exception(), {});
  }
  settle(loss, error);
}

void Call::abandon(const std::exception_ptr& error) noexcept {
  const std::exception_ptr located = locate(error, {});
  note_reported(located);
  settle(0, located);
}

}  // namespace rondo
