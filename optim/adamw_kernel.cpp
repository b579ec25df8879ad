#include "rondo/optim/adamw_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/optim/adamw_kernel.cpp"
#include <hwy/foreach_target.h>

#include "rondo/optim/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

struct AdamWRule {
  AdamWCoefficients c;

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, const Moments<D>& moments) const {
    V mean = moments.load(0);
    V square = moments.load(1);
    // Not mean + (gradient - mean) * (1 - beta1), whose tiny last changes would be flushed to zero.
    mean = mean * hn::Set(d, c.beta1) + hn::Set(d, c.one_minus_beta1) * gradient;
    square = square * hn::Set(d, c.beta2) + hn::Set(d, c.one_minus_beta2) * gradient * gradient;
    moments.store(0, mean);
    moments.store(1, square);
    const V rms = hn::Sqrt(square) * hn::Set(d, c.rms_correction) + hn::Set(d, c.eps);
    return weight * hn::Set(d, c.decay) - hn::Set(d, c.step_size) * mean / rms;
  }
};

void sweep_adamw(const Slice& slice, const AdamWCoefficients& coefficients) {
  sweep(slice, AdamWRule{coefficients});
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(sweep_adamw);

void adamw_kernel(const Slice& slice, const AdamWCoefficients& coefficients) {
  HWY_DYNAMIC_DISPATCH(sweep_adamw)(slice, coefficients);
}

}  // namespace rondo
#endif
