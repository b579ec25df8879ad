#pragma once

#include "rondo/optim/elementwise.h"

namespace rondo {

/// What one step's arithmetic needs, worked out in double precision.
struct AdamWCoefficients {
  float decay;  // 1 - lr * weight_decay
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float step_size;       // lr / (1 - beta1^t)
  float rms_correction;  // 1 / sqrt(1 - beta2^t)
  float eps;
};

/// Runs on the best SIMD target that this processor has.
void adamw_kernel(const Slice& slice, const AdamWCoefficients& coefficients);

}  // namespace rondo
