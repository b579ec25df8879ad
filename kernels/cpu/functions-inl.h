// What kernels/formulas.h is written in. Each function takes any float, NaN and infinities too.
#if defined(RONDO_KERNELS_CPU_FUNCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_KERNELS_CPU_FUNCTIONS_INL_H_
#undef RONDO_KERNELS_CPU_FUNCTIONS_INL_H_
#else
#define RONDO_KERNELS_CPU_FUNCTIONS_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "rondo/kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

using Flags = hn::Mask<FloatTag>;

HWY_INLINE Floats choose(Flags condition, Floats yes, Floats no) {
  return hn::IfThenElse(condition, yes, no);
}
HWY_INLINE Flags is_nan(Floats x) { return hn::IsNaN(x); }
HWY_INLINE Floats larger(Floats a, Floats b) { return choose(hn::Or(a < b, is_nan(b)), b, a); }
HWY_INLINE Floats smaller(Floats a, Floats b) { return choose(hn::Or(a > b, is_nan(b)), b, a); }
HWY_INLINE Floats abs_of(Floats x) { return hn::Abs(x); }
HWY_INLINE Floats sqrt_of(Floats x) { return hn::Sqrt(x); }
HWY_INLINE Floats rsqrt_of(Floats x) { return splat(1) / hn::Sqrt(x); }

HWY_INLINE Floats exp_of(Floats x) {
  // Beyond these bounds the result is 0 or infinite, and Highway's would be undefined.
  return choose(is_nan(x), x, hn::Exp(kFloats, hn::Clamp(x, splat(-105), splat(89))));
}

HWY_INLINE Floats log_of(Floats x) {
  const Floats special =
      choose(x == splat(0), splat(-INFINITY), choose(x < splat(0), splat(NAN), x));
  return choose(hn::And(x > splat(0), x < splat(INFINITY)), hn::Log(kFloats, x), special);
}

// The quotient makes up for the rounding of 1 + x.
HWY_INLINE Floats log1p_of(Floats x) {
  const Floats sum = splat(1) + x;
  return choose(hn::Or(sum == splat(1), x == splat(INFINITY)), x,
                log_of(sum) * (x / (sum - splat(1))));
}

HWY_INLINE Floats tanh_of(Floats x) { return choose(is_nan(x), x, hn::Tanh(kFloats, x)); }

HWY_INLINE Floats sigmoid_of(Floats x) {
  const Floats small = exponential(hn::Neg(hn::Abs(x)));  // never overflows
  return choose(x < splat(0), small, splat(1)) / (splat(1) + small);
}

// log(1 + exp(-|x|)), as the series of 2 atanh(s), where s is at most 1/3.
HWY_INLINE Floats softplus_excess(Floats x) {
  const Floats small = exponential(hn::Neg(hn::Abs(x)));
  const Floats s = small / (splat(2) + small);
  Floats series = splat(2.0F / 13);
  for (const float power : {11, 9, 7, 5, 3, 1})
    series = hn::MulAdd(series, s * s, splat(2 / power));
  return s * series;
}

HWY_INLINE Floats normal_cdf(Floats x) {
  // The tail is exp(-x^2 / 2) t p(t). p is a least-squares fit, with a relative error of 2e-7.
  const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3F), splat(1));
  Floats p = splat(0.03622282F);
  for (const float coefficient : {-0.1593522F, 0.20981547F, -0.05664108F, 0.13000287F, 0.09951417F,
                                  0.12081207F, 0.119625874F})
    p = hn::MulAdd(p, t, splat(coefficient));
  const Floats tail = exponential(splat(-0.5F) * x * x) * t * p;
  return choose(x < splat(0), tail, splat(1) - tail);
}

// For what Highway lacks: the standard library, a lane at a time.
HWY_INLINE Floats by_lane(float (*function)(float, float), Floats a, Floats b) {
  float first[kLanes];
  float second[kLanes];
  store(first, a);
  store(second, b);
  for (std::int64_t i = 0; i < kLanes; ++i) first[i] = function(first[i], second[i]);
  return load(first);
}

HWY_INLINE Floats power_of(Floats base, Floats exponent) { return by_lane(::powf, base, exponent); }

// Highway's own take angles only up to 39,000.
HWY_INLINE Floats sin_of(Floats x) {
  return by_lane([](float angle, float) { return std::sin(angle); }, x, x);
}
HWY_INLINE Floats cos_of(Floats x) {
  return by_lane([](float angle, float) { return std::cos(angle); }, x, x);
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
