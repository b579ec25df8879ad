#pragma once

#include <optional>
#include <vector>

#include "rondo/core/autograd.h"
#include "rondo/core/context.h"
#include "rondo/runtime/layer_list.h"

namespace rondo {

/// One layer's forward pass over one micro-batch, and perhaps its backward pass. Every layer has a
/// tape of its own, so where stages are cut changes no bit.
///
/// A gradient is a list with an entry for each tensor of a value, in order; an entry is no tensor
/// where there is no gradient.
class Pass {
 public:
  struct Options {
    RandomKey random_key;
    /// Whether `backward` will follow.
    bool keep = false;
    /// See Context::Options.
    std::optional<int> recompute_save_points;
  };

  Pass(const LayerList& layers, int index, Stream& stream, Allocator& allocator,
       std::span<const Binding> bindings)
      : layers_(layers),
        index_(index),
        stream_(stream),
        allocator_(allocator),
        bindings_(bindings) {}

  /// Only the loss looks at `labels`. After a recomputation, the output's elements may be garbage.
  Value forward(const Value& input, const Value& labels, const Options& options);
  /// Returns the input's gradient. The loss needs no `output_gradient`.
  Value backward(Value output_gradient);

  int save_points() const { return save_points_; }
  double flops() const { return flops_; }

 private:
  const LayerList& layers_;
  int index_;
  Stream& stream_;
  Allocator& allocator_;
  std::span<const Binding> bindings_;
  Tape tape_;
  std::vector<std::shared_ptr<Variable>> inputs_;
  std::vector<std::shared_ptr<Variable>> outputs_;
  int save_points_ = 0;
  double flops_ = 0;
};

/// The same value, with each defined tensor replaced.
Value map_tensors(const Value& value, const std::function<Tensor(const Tensor&)>& change);

/// What the value's tensors take in an arena.
std::size_t bytes_of(const Value& value);

}  // namespace rondo
