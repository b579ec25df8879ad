#pragma once

#include <cstdint>
#include <memory>

#include "rondo/core/module.h"

namespace rondo {

struct EagerOptions {
  /// Whether dropout drops and buffers change.
  bool training = true;
  /// Without gradients, ops keep nothing for `backward`.
  bool gradients = true;
  /// Of the ops' random numbers.
  std::uint64_t seed = 0;
};

/// While it lives, this thread can call ops on host tensors, and the `forward` of `modules`, with
/// no runtime or pipeline. Each op runs at once, on the CPU:
///
///     Eager eager({layer});
///     eager.backward(mse_loss(layer->forward(x).tensor(), y));
///     const Tensor gradient = eager.gradient(layer->parameters()[0]);
///
/// The modules must have been initialised or loaded, and no pipeline may train them meanwhile.
/// With none, it also works in a step function. Which parameters are frozen is settled when it
/// begins. Make it a local variable: a thread's Eagers and Graphs must end in the reverse order of
/// their beginnings.
class Eager {
 public:
  explicit Eager(const Modules& modules = {}, const EagerOptions& options = {});
  Eager(const Eager&) = delete;
  Eager& operator=(const Eager&) = delete;
  ~Eager();

  /// The same elements, as a tensor whose gradient is wanted.
  Tensor variable(const Tensor& tensor);

  /// Runs the ops that led to `loss`, one fp32 number, backwards. That releases what they kept, so
  /// a later loss that depends on one of them is an error. Gradients add up over calls.
  void backward(const Tensor& loss);
  /// Sets every gradient to zero.
  void discard_gradients();

  /// An fp32 copy of the gradient so far: zeros if `backward` has not reached it.
  Tensor gradient(const Tensor& variable) const;
  Tensor gradient(const Parameter& parameter) const;

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace rondo
