#pragma once

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/random.h"
#include "rondo/core/stream.h"
#include "rondo/kernels/formulas.h"
#include "rondo/kernels/walk.h"

namespace rondo {

/// Applies a formula to each element. Its a, b and c are the arrays of the walk.
struct MapElements {
  Formula formula;
  DType dtype;
  /// One that is null reads as its number.
  std::array<const void*, Walk::kArrays> inputs;
  /// For a, b, c and d.
  std::array<float, Walk::kArrays + 1> numbers;
  void* out;
  Walk walk;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Multiplies element i by 0 if word i of the key's sequence is below `threshold`, else by `scale`.
struct DropElements {
  DType dtype;
  const void* x;
  void* out;
  std::int64_t count;
  RandomKey key;
  std::uint64_t threshold;
  float scale;

  constexpr float factor(std::uint32_t word) const { return word < threshold ? 0 : scale; }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// out[0] = the sum of x over `divisor`, added in double in an order that `count` alone decides.
struct SumElements {
  DType dtype;
  const void* x;
  double* partials;  // workspace [partial_count(count)]
  float* out;
  std::int64_t count;
  double divisor;

  static constexpr std::int64_t partial_count(std::int64_t elements) {
    return std::clamp<std::int64_t>(ceil_div(elements, 8192), 1, 2048);
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Fills `out` with value[0] over `divisor`.
struct SpreadElement {
  DType dtype;
  const float* value;
  void* out;
  std::int64_t count;
  double divisor;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
