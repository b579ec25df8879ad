#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "rondo/core/tensor_parts.h"

namespace rondo {

class SparseGradient;

/// Where a tensor's gradient gathers. A parameter has one of the sinks.
struct Variable {
  Tensor gradient;
  Tensor sink;  // fp32
  SparseGradient* sparse_sink = nullptr;
  std::int64_t sparse_offset = 0;
  /// Its gradient is the loss scale that backward starts from, and nothing else.
  bool is_root = false;
};

inline bool requires_grad(const Tensor& tensor) { return TensorParts::variable(tensor) != nullptr; }

/// The same elements, as a new leaf whose gradient `take_gradient` returns.
Tensor as_leaf(const Tensor& tensor);
/// No tensor if backward did not reach it.
Tensor take_gradient(const Tensor& leaf);
/// Adds to the tensor's gradient, if it requires one. Never changes memory that others can see.
void add_gradient(const Tensor& tensor, Tensor gradient);

/// What an op's backward function works with. Indices are those given to `record`.
class Gradients {
 public:
  /// No tensor if nothing used that output; at least one output has a gradient.
  const Tensor& of_output(int index = 0) const { return of_outputs_[index]; }
  bool output_is_root(int index = 0) const { return outputs_[index]->is_root; }

  bool wants(int input) const { return inputs_[input] != nullptr; }
  /// Does nothing if that input wants no gradient.
  void add(int input, Tensor gradient);
  /// The fp32 tensor to add the gradient of `tensor`, that input, into: a parameter's own sum, else
  /// zeros that are passed on afterwards. No tensor if the input wants no gradient.
  Tensor sink(int input, const Tensor& tensor);
  const Variable* variable(int input) const { return inputs_[input].get(); }

 private:
  friend class Tape;
  struct Temporary {
    int input;
    DType dtype;
    Tensor sum;
  };

  std::vector<std::shared_ptr<Variable>> inputs_;
  std::vector<std::shared_ptr<Variable>> outputs_;
  std::vector<Tensor> of_outputs_;
  std::vector<Temporary> temporaries_;
};

using Backward = std::function<void(Gradients&)>;

/// The ops of one forward pass, in order.
class Tape {
 public:
  void push(std::initializer_list<const Tensor*> inputs, std::initializer_list<Tensor*> outputs,
            Backward backward) {
    push(std::span(inputs), std::span(outputs), std::move(backward));
  }
  void push(std::span<const Tensor* const> inputs, std::span<Tensor* const> outputs,
            Backward backward);

  /// Adds work that finds its own gradients, and so runs whether or not any has reached it.
  void push(std::function<void()> backward);

  /// Runs the ops backwards in the current context, from the gradients that their outputs have
  /// been given. Each op's tensors are released as soon as it has run.
  void backward();
  /// Starts from the context's loss scale as the gradient of `loss`.
  void backward(const Tensor& loss);
  /// The same, but the ops that it does not reach stay for a later loss, as long as a tensor leads
  /// to them. Reaching an op for the second time is an error.
  void backward_and_keep_the_rest(const Tensor& loss);

 private:
  struct Node {
    /// Returns whether a gradient has reached it. If none has, it is as it was.
    bool run();

    Gradients gradients;
    Backward backward;
  };

  std::vector<Node> nodes_;
};

/// Whether an op's backward function reads any tensor of the forward pass.
enum class Saves { tensors, nothing };

/// Records an op, if the context has a tape and an input requires a gradient. Inputs may be absent.
///
/// This is also the op's save point: call it as soon as all that `backward` reads has been
/// launched. An op that keeps only its inputs records before it launches, so that a recomputation
/// that ends with it skips its kernel.
void record(std::initializer_list<const Tensor*> inputs, std::initializer_list<Tensor*> outputs,
            Backward backward, Saves saves = Saves::tensors);

}  // namespace rondo
