#pragma once

#include <algorithm>

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"
#include "rondo/kernels/delta_heads.h"

namespace rondo {

/// What forward and backward both need; see `delta_rule`. The unit of work is one value head of one
/// sequence.
struct DeltaRule {
  static constexpr int kChunk = 64;
  /// So many units are under way at once on a GPU.
  static constexpr std::int64_t kMostTeams = 128;

  DType dtype;
  std::int64_t tokens, sequences;
  DeltaHeads heads;
  const void* qkv;              // [tokens, heads.qkv_width()]
  const float* log_decays;      // [tokens, heads.value]
  const float* betas;           // the same
  const std::int32_t* offsets;  // [sequences + 1]
  /// [chunk_slots(), heads.state_size()]: the state before each chunk. Forward may do without.
  float* chunk_states;
  float* workspace;  // [teams(), team_floats()]

  /// Chunk c of sequence s has the slot offsets[s] / kChunk + s + c.
  constexpr std::int64_t chunk_slots() const { return tokens / kChunk + sequences; }
  constexpr std::int64_t units() const { return sequences * heads.value; }
  constexpr std::int64_t teams() const { return units() < kMostTeams ? units() : kMostTeams; }
  constexpr std::int64_t team_floats() const {
    return heads.key_size * heads.value_size +
           kChunk * (4 * heads.key_size + 6 * heads.value_size + 6 * kChunk + 8);
  }
  /// Of the products that take a chunk through the state, and through itself.
  double state_flops() const { return 2.0 * tokens * heads.state_size(); }
  double chunk_flops() const {
    return 1.0 * tokens * heads.value * kChunk * (heads.key_size + heads.value_size);
  }
};

struct DeltaRuleForward {
  DeltaRule op;
  void* out;  // [tokens, heads.value_width()]
  /// For generation: [any, heads.state_size()], where sequence s leaves its state in row
  /// `places[s]`. If it `continues`, it also starts from there.
  float* carried = nullptr;
  const std::int32_t* places = nullptr;
  bool continues = false;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 3 * op.state_flops() + 4 * op.chunk_flops(); }
};

struct DeltaRuleBackward {
  DeltaRule op;
  const void* dout;
  /// [tokens, 2, heads.value, heads.key_size]: for each value head, its part of its query's and its
  /// key's gradient.
  void* dqk;
  void* dv;  // [tokens, heads.value_width()]
  float* dlog_decays;
  float* dbetas;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return 7 * op.state_flops() + 11 * op.chunk_flops(); }
};

}  // namespace rondo
