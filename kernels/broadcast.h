#pragma once

#include "rondo/kernels/formulas.h"
#include "rondo/kernels/operands.h"

// What the general ops are built from. Unless a comment says so, nothing here checks its arguments
// or records a gradient.

namespace rondo {

/// A tensor, or a number that stands for a tensor with no dimension.
struct Operand {
  Operand(Tensor elements) : tensor(std::move(elements)) {}
  Operand(double value) : number(value), is_number(true) {}

  Tensor tensor;
  double number = 0;
  bool is_number = false;
};

/// Throws, naming `op` and both shapes, unless they broadcast.
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
/// Throws likewise unless `shape` broadcasts to `target`.
void check_broadcasts_to(std::string_view op, std::string_view name, const Shape& shape,
                         const Shape& target);

/// The nearest number that a compute dtype holds.
float rounded_to(DType dtype, double number);

/// Evaluates a formula. The operands have out's dtype, and broadcast to its shape.
void map_into(const Tensor& out, Formula formula, const Operand& a, const Operand& b = 0,
              const Operand& c = 0, double d = 0);
/// The same into a new tensor like a.
Tensor map(Formula formula, const Tensor& a, const Operand& b = 0, const Operand& c = 0,
           double d = 0);

/// x, of any dtype, repeated to fill `shape`.
Tensor broadcast_to(const Tensor& x, const Shape& shape);
/// The reverse, in fp32: x summed over what `shape` would be broadcast along, over `divisor`.
Tensor sum_to(const Tensor& x, const Shape& shape, double divisor = 1);

/// Adds an fp32 gradient to an input of `dtype`. A parameter's is not rounded on the way.
void add_unrounded(Gradients& gradients, int input, const Tensor& gradient, DType dtype);
/// Adds the gradient of an input of `shape`, given that of its broadcast copy.
void add_summed(Gradients& gradients, int input, const Tensor& gradient, const Shape& shape);

/// The differentiable loss of each element, for binary_cross_entropy.
Tensor binary_cross_entropies(const Tensor& input, const Tensor& target);

}  // namespace rondo
