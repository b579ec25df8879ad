#pragma once

#include <limits>

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

// Kernels over the rows of a matrix [rows, width].

namespace rondo {

struct SoftmaxForward {
  DType dtype;
  bool is_log;
  const void* x;
  void* y;
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct SoftmaxBackward {
  DType dtype;
  bool is_log;
  const void* y;
  const void* dy;
  void* dx;
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Logits and their classes. A row's loss is minus the sum over c of mass(c) log p(c), where
/// mass(c) = weight(c) (spread() + (1 - smoothing) [c is the target]).
struct ClassRows {
  /// What forward leaves for backward. p(c) = exp(x(c) - largest - log_sum).
  struct Summary {
    float largest, log_sum, total_mass;
  };

  DType dtype;
  const void* x;
  const std::int32_t* targets;
  const float* weights;  // [width], or null for ones
  Summary* summaries;
  std::int64_t rows, width;
  std::int32_t ignore_index;
  float smoothing;

  constexpr bool ignores(std::int64_t row) const { return targets[row] == ignore_index; }
  constexpr bool has_target(std::int64_t row) const {
    return !ignores(row) && targets[row] >= 0 && targets[row] < width;
  }
  constexpr float spread() const { return smoothing / static_cast<float>(width); }
  /// 0 if the row is ignored, and NaN if its target is out of range.
  constexpr float target_weight(std::int64_t row) const {
    if (!has_target(row)) return ignores(row) ? 0 : std::numeric_limits<float>::quiet_NaN();
    return weights != nullptr ? weights[targets[row]] : 1;
  }
  constexpr float target_mass(std::int64_t row) const {
    return (1 - smoothing) * target_weight(row);
  }
};

/// Each row's loss, and the weight of its target.
struct ClassLossForward {
  ClassRows op;
  float* losses;
  float* target_weights;

  /// What a kernel finds in a row. The last two are 0 without smoothing.
  struct Findings {
    float largest, log_sum;
    /// `largest` less the target's logit, or 0 if there is no target.
    float target_gap;
    float weighted_gaps, total_weight;
  };

  constexpr void store(std::int64_t row, const Findings& found) const {
    const float loss = op.target_mass(row) * (found.target_gap + found.log_sum) +
                       op.spread() * (found.weighted_gaps + found.total_weight * found.log_sum);
    losses[row] = op.ignores(row) ? 0 : loss;
    target_weights[row] = op.target_weight(row);
    op.summaries[row] = {found.largest, found.log_sum,
                         op.target_mass(row) + op.spread() * found.total_weight};
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// dx(c) = dloss (total_mass p(c) - mass(c)).
struct ClassLossBackward {
  ClassRows op;
  const float* dlosses;
  void* dx;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
