#include "rondo/runtime/visit.h"

#include <deque>

#include "rondo/runtime/pass.h"

namespace rondo {
namespace {

using Cargo = Call::Cargo;

// One micro-batch of one visit.
class MicroBatch {
 public:
  MicroBatch(const Visit& visit, Site& site, int index)
      : call_(*visit.call),
        layers_(call_.layers()),
        stage_(visit.stage),
        site_(site),
        index_(index) {}

  void run_forward() {
    auto [value, labels] = receive_input();
    for (int layer = stage_.begin; layer < stage_.end; ++layer) {
      Pass pass = start_pass(layer);
      value = pass.forward(value, labels, {.random_key = call_.random_key(layer, index_)});
      call_.save_points(layer, index_) = pass.save_points();
      site_.end_pass();
      if (call_.is_wanted(layer + 1)) send(Cargo::activation, layer + 1, value);
    }
  }

  void run_fused() {
    auto [value, labels] = receive_input();
    std::deque<Pass> passes;
    for (int layer = stage_.begin; layer < stage_.end; ++layer) {
      value = passes.emplace_back(start_pass(layer))
                  .forward(value, labels,
                           {.random_key = call_.random_key(layer, index_),
                            .keep = layer >= layers_.first_trained});
      site_.end_pass();
    }
    Value gradient;
    for (int layer = stage_.end - 1; layer >= std::max(stage_.begin, layers_.first_trained);
         --layer) {
      gradient = run_backward_pass(passes.back(), layer, std::move(gradient));
      passes.pop_back();
    }
    send(Cargo::activation, stage_.end, value);
  }

  void run_backward() {
    std::vector<Parcel> parcels;
    for (int layer = stage_.begin; layer < stage_.end; ++layer) {
      parcels.push_back(call_.take(Cargo::activation, layer, index_));
    }
    parcels.push_back(call_.take(Cargo::gradient, stage_.end, index_));
    const std::vector<Value> received = site_.receive(std::move(parcels));

    Value gradient = received.back();
    for (int layer = stage_.end - 1; layer >= stage_.begin; --layer) {
      Pass pass = start_pass(layer);
      pass.forward(received[layer - stage_.begin], {},
                   {.random_key = call_.random_key(layer, index_),
                    .keep = true,
                    .recompute_save_points = call_.save_points(layer, index_)});
      gradient = run_backward_pass(pass, layer, std::move(gradient));
    }
  }

 private:
  // The first layer's input, and the labels if the stage has the loss.
  std::pair<Value, Value> receive_input() {
    std::vector<Parcel> parcels(2);
    parcels[0] = call_.take(Cargo::activation, stage_.begin, index_);
    if (layers_[stage_.end - 1].loss) parcels[1] = call_.take(Cargo::labels, 0, index_);
    std::vector<Value> received = site_.receive(std::move(parcels));
    return {std::move(received[0]), std::move(received[1])};
  }

  Pass start_pass(int layer) {
    return {layers_, layer, site_.stream(), site_.allocator(), site_.bindings(layer)};
  }

  Value run_backward_pass(Pass& pass, int layer, Value output_gradient) {
    Value gradient = pass.backward(std::move(output_gradient));
    site_.end_pass();
    // The next visit waits for this gradient, so it goes down before the weights' gradients.
    if (layer == stage_.begin && layer > layers_.first_trained)
      send(Cargo::gradient, layer, gradient);
    if (index_ == call_.micro_batches() - 1) site_.send_gradients(layer);
    return gradient;
  }

  void send(Cargo cargo, int boundary, const Value& value) {
    call_.put(cargo, boundary, index_, site_.send(value));
  }

  Call& call_;
  const LayerList& layers_;
  const Stage& stage_;
  Site& site_;
  int index_;
};

}  // namespace

void run_visit(const Visit& visit, Site& site) {
  for (int index = 0; index < visit.call->micro_batches(); ++index) {
    MicroBatch micro_batch(visit, site, index);
    switch (visit.stage.kind) {
      case StageKind::forward:
        micro_batch.run_forward();
        break;
      case StageKind::fused:
        micro_batch.run_fused();
        break;
      case StageKind::backward:
        micro_batch.run_backward();
        break;
    }
    site.end_micro_batch(index);
  }
}

}  // namespace rondo
