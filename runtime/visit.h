#pragma once

#include <memory>
#include <vector>

#include "rondo/core/context.h"
#include "rondo/runtime/call.h"

namespace rondo {

/// One stage of one call, handed to a worker.
struct Visit {
  std::shared_ptr<Call> call;
  Stage stage;
};

/// Where a visit runs: a device, or the host. It moves the data; `run_visit` decides what runs.
class Site {
 public:
  virtual ~Site() = default;

  virtual Stream& stream() = 0;
  virtual Allocator& allocator() = 0;

  /// Starts a micro-batch. Returns the parcels' values, valid on `stream`.
  virtual std::vector<Value> receive(std::vector<Parcel> parcels) = 0;
  /// The layer's weights and gradient sums, valid on `stream`. The first time, this blocks until
  /// the layer has been updated.
  virtual std::span<const Binding> bindings(int layer) = 0;
  /// A layer's forward or backward pass has been queued.
  virtual void end_pass() {}
  virtual Parcel send(const Value& value) = 0;
  /// The layer's last backward pass has been queued: hands its gradient shares to the call.
  virtual void send_gradients(int layer) = 0;
  virtual void end_micro_batch(int /*micro_batch*/) {}
};

/// Queues the stage's work for every micro-batch, in order.
void run_visit(const Visit& visit, Site& site);

}  // namespace rondo
