#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "rondo/kernels/ops.h"

// The ops and their gradients as plain loops in double precision.

namespace rondo::test {

/// A number that remembers the terms that it is the sum of. Where they cancel, it is their size and
/// not its own that sets the error to expect.
struct Real {
  Real(double exact = 0) : value(exact), squares(exact * exact) {}
  Real(double sum, double sum_of_squares) : value(sum), squares(sum_of_squares) {}

  friend Real operator+(Real a, Real b) { return {a.value + b.value, a.squares + b.squares}; }
  friend Real operator-(Real a, Real b) { return {a.value - b.value, a.squares + b.squares}; }
  friend Real operator*(Real a, Real b) { return {a.value * b.value, a.squares * b.squares}; }
  Real& operator+=(Real other) { return *this = *this + other; }

  double value;
  double squares;
};

struct Array {
  explicit Array(Shape dimensions = {0}) : shape(std::move(dimensions)), values(numel(shape)) {}

  std::int64_t size() const { return std::ssize(values); }
  Real& operator[](std::int64_t i) { return values[i]; }
  const Real& operator[](std::int64_t i) const { return values[i]; }

  Shape shape;
  std::vector<Real> values;
};

using Indices = std::vector<std::int32_t>;

/// To the nearest number of `dtype`, ties to even. fp64 changes nothing.
double rounded(double value, DType dtype);
/// The largest relative error of that.
double unit_roundoff(DType dtype);
/// The distance between the dtype's numbers near zero.
double smallest_step(DType dtype);
/// In [-1, 1), and a function of its arguments alone.
double noise(std::uint64_t seed, std::int64_t index);

struct Problem {
  DType dtype;
  std::vector<Array> inputs;
  /// The output is a loss, whose gradient is 1.
  bool is_loss = false;

  /// The gradient that backward is given for an element of an output.
  double upstream(std::size_t output, std::int64_t index) const;
};

struct Solution {
  /// With zeros in these shapes, and in the inputs'.
  Solution(const Problem& problem, const std::vector<Shape>& output_shapes);

  std::vector<Array> outputs;
  std::vector<Array> gradients;
};

// Each takes the op's floating-point arguments from the problem, in the order of the comment.
namespace reference {

/// a, b
Solution add(const Problem& problem);
Solution sub(const Problem& problem);
Solution mul(const Problem& problem);
/// x, of which each element is multiplied by its factor
Solution scale(const Problem& problem, const std::function<double(std::int64_t)>& factor_of);
/// x
Solution sum(const Problem& problem, double divisor);
Solution log_sigmoid(const Problem& problem);
/// x, weight, and perhaps bias
Solution linear(const Problem& problem);
/// table
Solution embedding(const Problem& problem, const Indices& ids);
/// x, weight, and perhaps residual. The outputs are the normed sum and, if asked, the sum.
Solution rms_norm(const Problem& problem, double eps, bool with_sum);
/// gate_up
Solution swiglu(const Problem& problem);
/// qkv, and perhaps query_norm and key_norm
Solution qk_norm_rope(const Problem& problem, const Indices& positions, Heads heads,
                      const RopeOptions& options);
/// qkv, and perhaps sinks
Solution attention(const Problem& problem, const Indices& offsets, Heads heads,
                   std::int64_t window = 0);
/// x, weight
Solution linear_cross_entropy(const Problem& problem, const Indices& rows, const Indices& targets,
                              double scale);

}  // namespace reference
}  // namespace rondo::test
