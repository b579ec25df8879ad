#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rondo/tests/kernels/reference.h"

namespace rondo::test {

/// A floating-point argument, filled with noise.
struct Input {
  Shape shape;
  double amplitude = 1;
  /// In a model it would be a parameter.
  bool is_weight = false;
  /// Has so few digits that fp32 sums its products exactly.
  bool is_coarse = false;
};

inline Input weight(Shape shape) { return {.shape = std::move(shape), .is_weight = true}; }

using Tensors = std::vector<Tensor>;

/// One call of an op. Every test in cases_test.cpp runs on every case.
struct Case {
  std::string name;
  std::vector<Input> inputs;
  /// Calls the op in the current context.
  std::function<Tensors(const Tensors& inputs)> run;
  std::function<Solution(const Problem&)> solve;
  /// How many times a kernel may round an intermediate value to the dtype, on the way to a result.
  int inner_roundings = 0;
  bool is_loss = false;
  /// Sized to span the CPU's largest tiles, and too slow for a simulated GPU.
  bool cpu_only = false;
};

const std::vector<Case>& all_cases();
/// Those among them of convolution, normalisation and pooling.
std::vector<Case> layer_cases();
/// Those of mixtures of experts and of LoRA.
std::vector<Case> expert_cases();
/// Those of the delta rule and its convolution.
std::vector<Case> delta_cases();

}  // namespace rondo::test
