#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

constexpr float kGateLimit = 7;
constexpr float kGateSharpness = 1.702F;

/// See `expert_gate`.
struct ExpertGate {
  DType dtype;
  bool is_clamped;
  std::int64_t copies, width, experts;
  const void* gate_up;  // [copies, 2 * width]
  const std::int32_t* token_of_copy;
  const std::int32_t* expert_of_copy;
  const float* weights;  // [tokens, experts]

  constexpr std::int64_t weight_index(std::int64_t copy) const {
    return token_of_copy[copy] * experts + expert_of_copy[copy];
  }
};

struct ExpertGateForward {
  ExpertGate op;
  void* y;  // [copies, width]

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct ExpertGateBackward {
  ExpertGate op;
  const void* dy;
  void* dgate_up;
  float* dweights;  // zeroed

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
