#pragma once

#include <future>
#include <memory>
#include <vector>

#include "rondo/core/module.h"
#include "rondo/optim/optimizer.h"
#include "rondo/runtime/runtime.h"

namespace rondo {

class Scheduler;

struct StepOptions {
  /// Gradients are scaled down to at most this norm. 0 means no clipping.
  double clip_norm = 0;
};

struct StepResult {
  /// Before clipping.
  double grad_norm = 0;
  /// The loss or the gradient was not finite, so the weights and the optimizer are as they were.
  bool skipped = false;
};

/// Runs a list of layers, whose state stays in host memory, on a runtime's devices.
///
/// Calls copy their arguments, queue the work and return; they take effect in order. An error on a
/// worker comes out of the call's future, the following step's, and `synchronize`, and leaves the
/// weights as they were. One thread at a time may use a pipeline.
///
/// For the same micro-batches, results are the same to the bit on any number of devices of one
/// kind, with any memory cap and any number of threads.
class Pipeline {
 public:
  Pipeline(const Runtime& runtime, Layers layers);
  Pipeline(Pipeline&& other) noexcept;
  Pipeline& operator=(Pipeline&& other) noexcept;
  /// Waits for the work that is queued.
  ~Pipeline();

  /// Computes the gradients, and gives the sum of the micro-batches' losses. Unless it fails, a
  /// call needs a `step` before the next one on the same parameters.
  std::shared_future<double> forward_backward(const MicroBatches& inputs,
                                              const MicroBatches& labels,
                                              std::shared_ptr<const Loss> loss);
  /// Applies the gradients. Layers are updated first to last, and the next call follows right
  /// behind, so it sees every update, as in PyTorch.
  std::shared_future<StepResult> step(Optimizer& optimizer, const StepOptions& options = {});

  /// The sum of the micro-batches' losses, with no gradients.
  std::shared_future<double> evaluate(const MicroBatches& inputs, const MicroBatches& labels,
                                      std::shared_ptr<const Loss> loss);
  /// The last layer's outputs, in host memory, with no gradients.
  std::shared_future<MicroBatches> forward(const MicroBatches& inputs);

  /// Waits for all that is queued. Throws the first error since the last time.
  void synchronize();

 private:
  friend Scheduler& scheduler_of(Pipeline& pipeline);

  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace rondo
