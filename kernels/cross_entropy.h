#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

/// Each row's log-sum-exp less its target's logit; NaN where the target is out of range. If asked,
/// then overwrites the logits with (softmax - one-hot) * scale * its upstream.
struct CrossEntropyRows {
  DType dtype;
  void* logits;  // [rows, stride], of which `classes` columns count; the rest may hold anything
  const std::int32_t* targets;
  float* losses;                       // [rows]
  std::int64_t rows, classes, stride;  // the stride is a multiple of 8
  bool write_gradient;
  float scale;
  const float* upstream;  // on the device; null means 1
  /// 1 if each row has its own.
  std::int64_t upstream_stride = 0;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// out[0] = scale * the sum of the losses, added in double in a fixed order. `count` may be 0.
struct TotalLoss {
  const float* losses;
  float* out;
  std::int64_t count;
  float scale;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
