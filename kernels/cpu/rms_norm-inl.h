// RMSNorm of one row, which is a token's for rms_norm and a head's for qk_norm_rope.
#if defined(RONDO_KERNELS_CPU_RMS_NORM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_KERNELS_CPU_RMS_NORM_INL_H_
#undef RONDO_KERNELS_CPU_RMS_NORM_INL_H_
#else
#define RONDO_KERNELS_CPU_RMS_NORM_INL_H_
#endif

#include <cmath>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

HWY_INLINE float inverse_rms_of(const InputRow& x, float eps) {
  Floats squares = splat(0);
  for (std::int64_t i = 0; i < x.size(); i += kLanes) {
    const Floats value = x.load(i);
    squares = hn::MulAdd(value, value, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / static_cast<float>(x.size()) + eps);
}

HWY_INLINE void normalize(const InputRow& x, float inverse_rms, const InputRow& weight,
                          const OutputRow& y) {
  for (std::int64_t i = 0; i < x.size(); i += kLanes)
    y.store(i, x.load(i) * splat(inverse_rms) * weight.load(i));
}

/// Writes dx, plus `more_dx` if that is there, and adds to `dweight` if that is there.
HWY_INLINE void normalize_backward(const InputRow& x, float inverse_rms, const InputRow& weight,
                                   const InputRow& dy, const InputRow& more_dx, const OutputRow& dx,
                                   const OutputRow& dweight) {
  // With u = x * inverse_rms and g = dy * weight: dx = (g - u * mean(g * u)) * inverse_rms.
  const Floats scale = splat(inverse_rms);
  Floats products = splat(0);
  for (std::int64_t i = 0; i < x.size(); i += kLanes) {
    const Floats term = dy.load(i) * x.load(i) * scale;
    products = hn::MulAdd(term, weight.load(i), products);
    if (dweight) dweight.store(i, dweight.load(i) + term);
  }
  const Floats mean = splat(sum_of(products) / static_cast<float>(x.size()));
  for (std::int64_t i = 0; i < x.size(); i += kLanes) {
    const Floats value =
        hn::NegMulAdd(x.load(i) * scale, mean, dy.load(i) * weight.load(i)) * scale;
    dx.store(i, more_dx ? value + more_dx.load(i) : value);
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
