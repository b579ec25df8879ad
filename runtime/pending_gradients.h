#pragma once

#include <memory>
#include <vector>

#include "rondo/runtime/call.h"

namespace rondo {

/// One block's gradient, from its first call until a step takes it. Pipelines that share the block
/// share this too.
struct GatheredGradient {
  std::shared_ptr<ParameterBlock> block;
  /// The first layer that uses the block.
  int layer = 0;
  /// Those of its parameters that were trainable in some call.
  std::vector<Parameter> parameters;
  /// Valid once `calls` have ended.
  std::shared_ptr<double> sum_of_squares = std::make_shared<double>(0);
  std::vector<Future<double>> calls;
  /// Theirs, which know of an error before the calls have ended.
  std::vector<std::shared_ptr<const Order>> orders;
  /// Those of the last call.
  std::optional<LossScaler> scaler;
  std::shared_ptr<Landing> landing;
};

using GatheredGradients = std::vector<std::shared_ptr<GatheredGradient>>;

/// The gradients that a pipeline's calls have been asked for since its last step.
class PendingGradients {
 public:
  /// Books the gradients that the call makes, to be added to those that are pending.
  void book(Call& call, bool announces_landings);
  /// A joined forward call has no gradients yet, but is part of the step too.
  void watch(const Call& call) { joined_.push_back(call.shared_order()); }
  /// In the order of their first use.
  const GatheredGradients& gradients();
  /// The same, and later calls start from zero.
  GatheredGradients take();

  void drop();
  /// Drops them if one of the step's calls has failed, with an error that passes the test.
  void drop_if(bool (*test)(const std::exception_ptr&));

 private:
  void book_each_block(Call& call, bool announces_landings);

  std::vector<std::shared_ptr<const Order>> joined_;
  GatheredGradients gradients_;
};

}  // namespace rondo
