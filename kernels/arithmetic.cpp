#include "rondo/kernels/arithmetic.h"

#include <cmath>

#include "rondo/core/elementwise.h"
#include "rondo/kernels/broadcast.h"

namespace rondo {
namespace {

// What a function's gradient is computed from.
enum class From { input, output };

Tensor function_of(std::string_view op, Formula formula, const Tensor& x, Formula gradient,
                   From from, double first = 0, double second = 0) {
  check_elements(op, x);
  Tensor y = empty(x.shape(), x.dtype());
  const auto backward = [=, saved = from == From::input ? x : y](Gradients& gradients) {
    gradients.add(0, map(gradient, gradients.of_output(), saved, first, second));
  };
  if (from == From::output) map_into(y, formula, x, first, second);
  record({&x}, {&y}, backward);
  if (from == From::input) map_into(y, formula, x, first, second);
  return y;
}

Tensor empty_result(std::string_view op, const Operand& a, const Operand& b) {
  const Tensor& first = a.is_number ? b.tensor : a.tensor;
  check_elements(op, first, {&b.tensor});
  RONDO_CHECK(b.is_number || b.tensor.defined(), "{}: b is missing", op);
  return empty(broadcast_shapes(op, a.tensor.shape(), b.tensor.shape()), first.dtype());
}

// Records an op of two operands. `gradient(input, dy)` has dy's shape.
void record_pair(const Operand& a, const Operand& b, Tensor& y, Saves saves,
                 std::function<Tensor(int input, const Tensor& dy)> gradient) {
  const std::array shapes{a.tensor.shape(), b.tensor.shape()};
  const auto backward = [shapes, gradient = std::move(gradient)](Gradients& gradients) {
    for (const int input : {0, 1}) {
      if (gradients.wants(input))
        add_summed(gradients, input, gradient(input, gradients.of_output()), shapes[input]);
    }
  };
  record({&a.tensor, &b.tensor}, {&y}, backward, saves);
}

Tensor sum_of(const Tensor& a, const Operand& b) {
  Tensor y = empty_result("add", a, b);
  if (!b.is_number && a.shape() == b.tensor.shape()) {
    sum_into(y, a, b.tensor);
  } else {
    map_into(y, Formula::sum, a, b);
  }
  record_pair(a, b, y, Saves::nothing, [](int, const Tensor& dy) { return dy; });
  return y;
}

Tensor difference_of(const Operand& a, const Operand& b) {
  Tensor y = empty_result("sub", a, b);
  map_into(y, Formula::difference, a, b);
  record_pair(a, b, y, Saves::nothing, [](int input, const Tensor& dy) {
    return input == 0 ? dy : map(Formula::product, dy, -1);
  });
  return y;
}

// x times or over a number, whose gradient is the same of dy.
Tensor scaled(std::string_view op, Formula formula, const Tensor& x, double number) {
  Tensor y = empty_result(op, x, number);
  map_into(y, formula, x, number);
  record_pair(x, number, y, Saves::nothing,
              [=](int, const Tensor& dy) { return map(formula, dy, number); });
  return y;
}

// For the ops whose gradients are formulas of dy, a and b.
Tensor function_of(std::string_view op, Formula formula, const Operand& a, const Operand& b,
                   std::array<Formula, 2> gradients) {
  Tensor y = empty_result(op, a, b);
  record_pair(a, b, y, Saves::tensors,
              [=](int input, const Tensor& dy) { return map(gradients[input], dy, a, b); });
  map_into(y, formula, a, b);
  return y;
}

Tensor quotient_of(const Operand& a, const Tensor& b) {
  return function_of("div", Formula::quotient, a, b,
                     {Formula::dividend_gradient, Formula::divisor_gradient});
}

Tensor power_of(const Operand& a, const Operand& b) {
  return function_of("pow", Formula::power, a, b,
                     {Formula::base_gradient, Formula::exponent_gradient});
}

Tensor clamped(std::string_view op, const Tensor& x, double min, double max) {
  check_elements(op, x);
  return function_of(op, Formula::clamp, x, Formula::clamp_gradient, From::input,
                     rounded_to(x.dtype(), min), rounded_to(x.dtype(), max));
}

Tensor sum_over(const Tensor& x, double divisor) {
  const Tensor partials = empty({SumElements::partial_count(x.numel())}, DType::fp64);
  Tensor total = empty({}, DType::fp32);
  launch(SumElements{x.dtype(), address_of(x), address_of<double>(partials),
                     address_of<float>(total), x.numel(), divisor});
  const auto backward = [shape = x.shape(), dtype = x.dtype(), divisor](Gradients& gradients) {
    Tensor dx = empty(shape, dtype);
    launch(SpreadElement{dtype, address_of<float>(gradients.of_output()), address_of(dx),
                         dx.numel(), divisor});
    gradients.add(0, std::move(dx));
  };
  record({&x}, {&total}, backward, Saves::nothing);
  return total;
}

Tensor dropped(const Tensor& x, RandomKey key, double p) {
  Tensor y = empty(x.shape(), x.dtype());
  launch(DropElements{x.dtype(), address_of(x), address_of(y), x.numel(), key,
                      static_cast<std::uint64_t>(std::llround(p * 0x1p32)),
                      p < 1 ? static_cast<float>(1 / (1 - p)) : 0});
  return y;
}

}  // namespace

Tensor add(const Tensor& a, const Tensor& b) { return sum_of(a, b); }
Tensor add(const Tensor& x, double number) { return sum_of(x, number); }

Tensor sub(const Tensor& a, const Tensor& b) { return difference_of(a, b); }
Tensor sub(const Tensor& x, double number) { return difference_of(x, number); }
Tensor sub(double number, const Tensor& x) { return difference_of(number, x); }

Tensor mul(const Tensor& a, const Tensor& b) {
  Tensor y = empty_result("mul", a, b);
  // Each input is kept only for the other's gradient.
  const std::array others{requires_grad(a) ? b : Tensor(), requires_grad(b) ? a : Tensor()};
  record_pair(a, b, y, Saves::tensors, [others](int input, const Tensor& dy) {
    return map(Formula::product, dy, others[input]);
  });
  map_into(y, Formula::product, a, b);
  return y;
}
Tensor mul(const Tensor& x, double number) { return scaled("mul", Formula::product, x, number); }
Tensor neg(const Tensor& x) { return scaled("neg", Formula::product, x, -1); }

Tensor div(const Tensor& a, const Tensor& b) { return quotient_of(a, b); }
Tensor div(const Tensor& x, double number) { return scaled("div", Formula::quotient, x, number); }
Tensor div(double number, const Tensor& x) { return quotient_of(number, x); }

Tensor pow(const Tensor& base, const Tensor& exponent) { return power_of(base, exponent); }
Tensor pow(double base, const Tensor& exponent) { return power_of(base, exponent); }
Tensor pow(const Tensor& base, double exponent) {
  check_elements("pow", base);
  if (exponent == 2) return square(base);
  if (exponent == 0.5) return sqrt(base);
  if (exponent == -0.5) return rsqrt(base);
  return power_of(base, exponent);
}

Tensor maximum(const Tensor& a, const Tensor& b) {
  return function_of("maximum", Formula::maximum, a, b,
                     {Formula::if_not_less, Formula::if_not_greater});
}

Tensor minimum(const Tensor& a, const Tensor& b) {
  return function_of("minimum", Formula::minimum, a, b,
                     {Formula::if_not_greater, Formula::if_not_less});
}

Tensor abs(const Tensor& x) {
  return function_of("abs", Formula::abs, x, Formula::abs_gradient, From::input);
}

Tensor square(const Tensor& x) {
  return function_of("square", Formula::square, x, Formula::square_gradient, From::input);
}

Tensor sqrt(const Tensor& x) {
  return function_of("sqrt", Formula::sqrt, x, Formula::sqrt_gradient, From::output);
}

Tensor rsqrt(const Tensor& x) {
  return function_of("rsqrt", Formula::rsqrt, x, Formula::rsqrt_gradient, From::output);
}

Tensor exp(const Tensor& x) {
  return function_of("exp", Formula::exp, x, Formula::product, From::output);
}

Tensor log(const Tensor& x) {
  return function_of("log", Formula::log, x, Formula::quotient, From::input);
}

Tensor log1p(const Tensor& x) {
  return function_of("log1p", Formula::log1p, x, Formula::log1p_gradient, From::input);
}

Tensor sin(const Tensor& x) {
  return function_of("sin", Formula::sin, x, Formula::sin_gradient, From::input);
}

Tensor cos(const Tensor& x) {
  return function_of("cos", Formula::cos, x, Formula::cos_gradient, From::input);
}

Tensor tanh(const Tensor& x) {
  return function_of("tanh", Formula::tanh, x, Formula::tanh_gradient, From::output);
}

Tensor relu(const Tensor& x) {
  return function_of("relu", Formula::relu, x, Formula::relu_gradient, From::output);
}

Tensor silu(const Tensor& x) {
  return function_of("silu", Formula::silu, x, Formula::silu_gradient, From::input);
}

Tensor sigmoid(const Tensor& x) {
  return function_of("sigmoid", Formula::sigmoid, x, Formula::sigmoid_gradient, From::output);
}

Tensor softplus(const Tensor& x) {
  return function_of("softplus", Formula::softplus, x, Formula::softplus_gradient, From::input);
}

Tensor log_sigmoid(const Tensor& x) {
  return function_of("log_sigmoid", Formula::log_sigmoid, x, Formula::log_sigmoid_gradient,
                     From::input);
}

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  return function_of("leaky_relu", Formula::leaky_relu, x, Formula::leaky_relu_gradient,
                     From::input, negative_slope);
}

Tensor gelu(const Tensor& x, GeluApproximation approximate) {
  return approximate == GeluApproximation::none
             ? function_of("gelu", Formula::gelu, x, Formula::gelu_gradient, From::input)
             : function_of("gelu", Formula::tanh_gelu, x, Formula::tanh_gelu_gradient, From::input);
}

Tensor clamp(const Tensor& x, double min, double max) { return clamped("clamp", x, min, max); }
Tensor clamp_min(const Tensor& x, double min) { return clamped("clamp_min", x, min, INFINITY); }
Tensor clamp_max(const Tensor& x, double max) { return clamped("clamp_max", x, -INFINITY, max); }

Tensor binary_cross_entropies(const Tensor& input, const Tensor& target) {
  return function_of("binary_cross_entropy", Formula::bce, input, target,
                     {Formula::bce_input_gradient, Formula::bce_target_gradient});
}

Tensor sum(const Tensor& x) {
  check_elements("sum", x);
  return sum_over(x, 1);
}

Tensor mean(const Tensor& x) {
  check_elements("mean", x);
  return sum_over(x, static_cast<double>(x.numel()));
}

Tensor dropout(const Tensor& x, double p) {
  check_elements("dropout", x);
  RONDO_CHECK(p >= 0 && p <= 1, "dropout: p must be from 0 to 1, not {}", p);
  Context& context = Context::current();
  if (!context.is_training() || p == 0) return x;
  // Backward needs only the key, which a recomputation draws even when it skips the kernel.
  const RandomKey key = context.next_random_key();
  Tensor y = dropped(x, key, p);
  const auto backward = [key, p](Gradients& gradients) {
    gradients.add(0, dropped(gradients.of_output(), key, p));
  };
  record({&x}, {&y}, backward, Saves::nothing);
  return y;
}

}  // namespace rondo
