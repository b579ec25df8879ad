#pragma once

#include <memory>
#include <string>

#include "rondo/core/tensor.h"

namespace rondo {

struct ParameterState;

/// A handle to weights that live in host memory. Copies refer to the same weights.
class Parameter {
 public:
  /// No parameter: it converts to no tensor.
  Parameter() = default;

  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const;

  /// A change applies to the calls and steps that are asked for after it.
  bool trainable() const;
  void set_trainable(bool trainable) const;

  /// Inside a layer's `forward`: the weights on the device that is running it.
  operator Tensor() const;

  /// An fp32 copy of the master weights, after any update that is under way.
  Tensor read() const;
  /// Replaces the weights with a host tensor's, after the queued work that uses them.
  void write(const Tensor& values) const;
  /// An fp32 copy of the gradient gathered so far, unscaled and not clipped, after the calls that
  /// are under way. An `exact` step leaves it readable, and an `async` step does not.
  Tensor gradient() const;

  friend bool operator==(const Parameter&, const Parameter&) = default;

 private:
  friend class Module;
  friend ParameterState& state_of(const Parameter& parameter);
  explicit Parameter(std::shared_ptr<ParameterState> state) : state_(std::move(state)) {}

  std::shared_ptr<ParameterState> state_;
};

struct NamedParameter {
  std::string name;
  Parameter parameter;
};

/// How `initialize` fills a parameter: with normal numbers, which a `stddev` of 0 makes constant.
struct Initializer {
  float mean = 0;
  float stddev = 0;
  /// Adds a uniform number between -bound and bound.
  float bound = 0;
  /// An index of the first dimension that is all zeros, as for an embedding's padding.
  std::int64_t zero_row = -1;
};

}  // namespace rondo
