#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

// Taking tokens to their experts and back. The arrays are those of `Routing`.

namespace rondo {

struct ChooseExperts {
  const float* scores;   // [tokens, experts]
  std::int32_t* chosen;  // [tokens, count]
  std::int64_t tokens;
  std::int32_t experts, count;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct GroupTokens {
  const std::int32_t* chosen;  // [tokens, count], distinct within a token
  std::int64_t tokens;
  std::int32_t experts, count;
  std::int32_t* offsets;
  std::int32_t* token_of_copy;
  std::int32_t* expert_of_copy;
  std::int32_t* copies;
  std::uint8_t* mask;  // zeroed

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// out[t] = residual[t] + the sum of rows[copies[t, j]], in the order of j.
struct SumCopies {
  DType dtype;
  const void* rows;
  const std::int32_t* copies;  // [tokens, count]
  const void* residual;        // may be null
  void* out;
  std::int64_t tokens, count, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
