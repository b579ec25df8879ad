#include "rondo/runtime/pending_gradients.h"

#include <algorithm>

namespace rondo {
namespace {

template <class T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::find(items.begin(), items.end(), item) == items.end()) items.push_back(item);
}

}  // namespace

void PendingGradients::book(Call& call, bool announces_landings) {
  try {
    book_each_block(call, announces_landings);
  } catch (...) {  // no step may find only some of the call's gradients
    drop();
    throw;
  }
}

void PendingGradients::book_each_block(Call& call, bool announces_landings) {
  const LayerList& layers = call.layers();
  for (int layer = 0; layer < layers.size(); ++layer) {
    for (const BlockUse& use : layers[layer].blocks) {
      if (!use.needs_gradient) continue;
      auto gathered = std::static_pointer_cast<GatheredGradient>(use.block->gatherer());
      if (!gathered) {
        gathered = std::make_shared<GatheredGradient>(GatheredGradient{use.block, layer});
        use.block->set_gatherer(gathered);
      }
      add_once(gradients_, gathered);
      for (const Parameter& parameter : use.trainable) add_once(gathered->parameters, parameter);
      if (!use.writes_gradient) continue;

      const bool continues = !gathered->calls.empty();
      const bool ends_in_fp32 = continues || call.terms().accumulates;
      // The host's layers keep their sums in the call from round to round.
      const bool has_rounds = call.order().rounds() > 1 && layer >= layers.host_layers;
      gathered->calls.push_back(call.results().loss);
      gathered->orders.push_back(call.shared_order());
      gathered->scaler = call.terms().scaler;
      BlockBooking& booking = call.bookings.at(use.block.get());
      booking.sum_of_squares = gathered->sum_of_squares;
      if (announces_landings) booking.landing = gathered->landing = std::make_shared<Landing>();
      booking.gradient = use.block->book_gradient(
          {continues, ends_in_fp32 || has_rounds, ends_in_fp32, call.scale()}, call.done());
    }
  }
}

const GatheredGradients& PendingGradients::gradients() {
  // Another pipeline's step may have taken those that it shares.
  std::erase_if(gradients_,
                [](const auto& gathered) { return gathered->block->gatherer() != gathered; });
  return gradients_;
}

GatheredGradients PendingGradients::take() {
  for (const auto& gathered : gradients()) gathered->block->set_gatherer(nullptr);
  joined_.clear();
  return std::exchange(gradients_, {});
}

void PendingGradients::drop() {
  for (const auto& gathered : take()) gathered->block->forget_gradient();
}

void PendingGradients::drop_if(bool (*test)(const std::exception_ptr&)) {
  const auto has_failed = [&](const std::vector<std::shared_ptr<const Order>>& orders) {
    return std::any_of(orders.begin(), orders.end(), [&](const auto& order) {
      const std::exception_ptr error = order->mailbox.error();
      return error && test(error);
    });
  };
  const GatheredGradients& all = gradients();
  if (has_failed(joined_) || std::any_of(all.begin(), all.end(), [&](const auto& gathered) {
        return has_failed(gathered->orders);
      })) {
    drop();
  }
}

}  // namespace rondo
