#pragma once

#include <algorithm>

#include "rondo/core/stream.h"
#include "rondo/kernels/heads.h"

namespace rondo {

/// From this length on, a forward pass saves attention's results for its recomputation. In 16 bits,
/// each byte spares as many FLOPs, and PCIe 4 moves it sooner than a GeForce card does those.
constexpr std::int64_t kLongRow = 8192;

/// What forward and backward both need. Query head h uses key and value head
/// h / (heads.query / heads.key_value). A sequence may be empty, and there may be no tokens.
struct Attention {
  DType dtype;
  std::int64_t tokens, sequences, max_length;
  Heads heads;
  float scale;                  // of the scores
  const void* qkv;              // [tokens, heads.qkv_width()]
  const std::int32_t* offsets;  // [sequences + 1]
  void* out;                    // [tokens, heads.query * heads.size]
  float* log_sum_exp;           // [heads.query, tokens]: natural, of the scaled scores
  /// See AttentionOptions. The log-sum-exp includes the sink, so backward need not know of it.
  std::int32_t window = INT32_MAX;
  const void* sinks = nullptr;

  /// Of one product over the causal half. An upper bound, as the lengths are on the device.
  double product_flops() const {
    return 1.0 * tokens * std::min(max_length, std::int64_t{2} * window) * heads.query * heads.size;
  }
};

struct AttentionForward {
  Attention op;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 2 * op.product_flops(); }
};

struct AttentionBackward {
  Attention op;  // only read
  const void* dout;
  void* dqkv;
  float* delta;  // workspace [heads.query, tokens], for each row's sum of dout * out

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 5 * op.product_flops(); }
};

/// After AttentionBackward: subtracts from dsinks [heads] the sum of delta times the sink's weight.
struct SinksBackward {
  AttentionBackward done;
  float* dsinks;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// See `attend_to_cache`.
struct CachedAttention {
  DType dtype;
  std::int64_t tokens;
  Heads heads;
  float scale;
  std::int32_t window;
  const void* sinks;
  const void* qkv;
  const void* cache;
  const std::int32_t* slots;
  const std::int32_t* positions;
  void* out;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
