#pragma once

#include "rondo/core/stream.h"
#include "rondo/kernels/heads.h"

namespace rondo {

/// What forward and backward both need. The angle is float(position) * inverse_frequencies[i],
/// rounded to fp32 as in transformers.
struct QkNormRope {
  DType dtype;
  std::int64_t tokens;
  Heads heads;  // of an even size
  const std::int32_t* positions;
  const void* query_norm;  // [heads.size]; both may be null
  const void* key_norm;
  float eps;
  float scale;
  float inverse_frequencies[kMaxHeadSize / 2];  // by value, so that no device copy is needed
};

struct QkNormRopeForward {
  QkNormRope op;
  const void* qkv;  // [tokens, heads.qkv_width()]
  void* out;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct QkNormRopeBackward {
  QkNormRope op;
  const void* qkv;  // null without norms
  const void* dout;
  void* dqkv;
  float* dquery_norm;  // added to; either may be null
  float* dkey_norm;
  float* partials;  // workspace [partial_sums(tokens), 2 * heads.size]; null without norms

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
