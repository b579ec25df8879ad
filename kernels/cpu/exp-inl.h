#if defined(RONDO_KERNELS_CPU_EXP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_KERNELS_CPU_EXP_INL_H_
#undef RONDO_KERNELS_CPU_EXP_INL_H_
#else
#define RONDO_KERNELS_CPU_EXP_INL_H_
#endif

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

/// e^x for x up to 88, to about one unit in the last place. Gives 0 below -87, and keeps NaN.
HWY_INLINE Floats exponential(Floats x) {
  // e^x = 2^n e^r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the lowest bits, here
  // with the exponent's bias.
  const Floats shifter = splat(0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, splat(1.442695F), shifter);
  const Floats n = shifted - shifter;
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  // ln 2 in two parts, of which the first is short enough for its product to be exact.
  const Floats r = hn::NegMulAdd(n, splat(-2.1219444e-4F), hn::NegMulAdd(n, splat(0x1.63p-1F), x));

  // A minimax fit over |r| <= ln 2 / 2, with a relative error of 3e-9.
  Floats series = hn::MulAdd(splat(0.0013814467F), r, splat(0.008368781F));
  series = hn::MulAdd(series, r, splat(0.041668393F));
  series = hn::MulAdd(series, r, splat(0.1666652F));
  series = hn::MulAdd(series, r, splat(0.49999994F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));
  return hn::IfThenZeroElse(x < splat(-87), series * power);
}

/// From e^-|x|, which cannot overflow.
HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), small, splat(1)) / (splat(1) + small);
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
