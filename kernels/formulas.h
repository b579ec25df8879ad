#pragma once

// Every element-wise formula, written once for both devices: X(name, its value from a, b, c and d).
// A function's argument is a, and its parameters are b and c. In a gradient a is dy, and the others
// move up by one; where a comment says "from y", b is the function's result.
//
// The helpers, from `splat` to `normal_cdf`, are in cpu/functions-inl.h and cuda/arithmetic.cu.
// `larger` and `smaller` keep NaN.

// clang-format off
#define RONDO_PLAIN_FORMULAS(X)                                                                    \
  X(sum, a + b)                                                                                    \
  X(difference, a - b)                                                                             \
  X(product, (a * b))                                                                              \
  X(maximum, larger(a, b))                                                                         \
  X(minimum, smaller(a, b))                                                                        \
  X(if_not_less, choose(b < c, splat(0), choose(b == c, a * splat(0.5F), a)))                      \
  X(if_not_greater, choose(b > c, splat(0), choose(b == c, a * splat(0.5F), a)))                   \
  /* 1 where a is the extreme b, and c where a is NaN */                                           \
  X(ties, choose(a == b, splat(1), choose(is_nan(a), c, splat(0))))                                \
  X(abs, abs_of(a))                                                                                \
  X(abs_gradient, a * choose(b > splat(0), splat(1), choose(b < splat(0), splat(-1), splat(0))))   \
  X(square, (a * a))                                                                               \
  X(square_gradient, a * (b + b))                                                                  \
  X(clamp, smaller(larger(a, b), c))                                                               \
  X(clamp_gradient, choose(b >= c, choose(b <= d, a, splat(0)), splat(0)))                         \
  X(relu, choose(a < splat(0), splat(0), a))                                                       \
  X(relu_gradient, choose(b <= splat(0), splat(0), a)) /* from y */                                \
  X(leaky_relu, choose(a > splat(0), a, a * b))                                                    \
  X(leaky_relu_gradient, choose(b > splat(0), a, a * c))                                           \
  X(rsqrt_gradient, splat(-0.5F) * a * b * b * b) /* from y */                                     \
  X(tanh_gradient, a * (splat(1) - b * b)) /* from y */                                            \
  X(sigmoid_gradient, a * (splat(1) - b) * b) /* from y */

// 2u, where the approximate GELU is x (1 + tanh u) / 2 = x sigmoid(2u), and x times its derivative.
#define RONDO_GELU_ANGLE(x) ((x) * (splat(1.5957691F) + splat(0.071354816F) * (x) * (x)))
#define RONDO_GELU_SLOPE(x) ((x) * (splat(1.5957691F) + splat(0.21406445F) * (x) * (x)))

#define RONDO_COSTLY_FORMULAS(X)                                                                   \
  X(quotient, a / b)                                                                               \
  X(dividend_gradient, a / c)                                                                      \
  X(divisor_gradient, splat(-1) * a * (b / c / c))                                                 \
  X(power, power_of(a, b))                                                                         \
  X(base_gradient, choose(c == splat(0), splat(0), a * (c * power_of(b, c - splat(1)))))           \
  X(exponent_gradient, a * choose(choose(c >= splat(0), b, splat(1)) == splat(0), splat(0),        \
                                  power_of(b, c) * log_of(b)))                                     \
  X(sqrt, sqrt_of(a))                                                                              \
  X(sqrt_gradient, a / (b + b)) /* from y */                                                       \
  X(rsqrt, rsqrt_of(a))                                                                            \
  X(exp, exp_of(a))                                                                                \
  X(log, log_of(a))                                                                                \
  X(log1p, log1p_of(a))                                                                            \
  X(log1p_gradient, a / (b + splat(1)))                                                            \
  X(sin, sin_of(a))                                                                                \
  X(sin_gradient, a * cos_of(b))                                                                   \
  X(cos, cos_of(a))                                                                                \
  X(cos_gradient, splat(-1) * a * sin_of(b))                                                       \
  X(tanh, tanh_of(a))                                                                              \
  X(sigmoid, sigmoid_of(a))                                                                        \
  X(silu, a * sigmoid_of(a))                                                                       \
  X(silu_gradient, a * sigmoid_of(b) * (splat(1) + b * (splat(1) - sigmoid_of(b))))                \
  X(gelu, a * normal_cdf(a))                                                                       \
  X(gelu_gradient, a * (normal_cdf(b) + b * splat(0.39894228F) * exp_of(splat(-0.5F) * b * b)))    \
  X(tanh_gelu, a * sigmoid_of(RONDO_GELU_ANGLE(a)))                                                \
  X(tanh_gelu_gradient,                                                                            \
    a * sigmoid_of(RONDO_GELU_ANGLE(b)) *                                                          \
        (splat(1) + RONDO_GELU_SLOPE(b) * (splat(1) - sigmoid_of(RONDO_GELU_ANGLE(b)))))           \
  X(softplus, larger(a, splat(0)) + softplus_excess(a))                                            \
  X(softplus_gradient, a * sigmoid_of(b))                                                          \
  X(log_sigmoid, smaller(a, splat(0)) - softplus_excess(a))                                        \
  X(log_sigmoid_gradient, a * sigmoid_of(splat(-1) * b))                                           \
  /* The binary cross-entropy of a probability and a target */                                     \
  X(bce, (b - splat(1)) * larger(log1p_of(splat(-1) * a), splat(-100)) -                           \
             b * larger(log_of(a), splat(-100)))                                                   \
  X(bce_input_gradient, a * (b - c) / larger((splat(1) - b) * b, splat(1e-12F)))                   \
  X(bce_target_gradient, a * (log1p_of(splat(-1) * b) - log_of(b)))
// clang-format on

namespace rondo {

#define RONDO_NAME(name, expression) name,
enum class Formula { RONDO_PLAIN_FORMULAS(RONDO_NAME) RONDO_COSTLY_FORMULAS(RONDO_NAME) };
#undef RONDO_NAME

/// Whether it has no division and no transcendental function.
constexpr bool is_plain(Formula formula) { return formula < Formula::quotient; }

}  // namespace rondo
