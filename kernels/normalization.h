#pragma once

#include <algorithm>
#include <cmath>

#include "rondo/core/numeric.h"
#include "rondo/core/stream.h"

#ifdef __CUDACC__
#define RONDO_HOST_DEVICE __host__ __device__
#else
#define RONDO_HOST_DEVICE
#endif

namespace rondo {

/// Normalises each group of channels in each sample of x [samples, rows, channels]. Batch norm is
/// the case of one sample, with a group for each channel.
///
/// Both passes sum two things for each channel over shares of the rows, add up the shares into the
/// first, turn those totals into a few numbers for each group, and go over the rows again.
struct ChannelNorm {
  DType dtype;
  std::int64_t samples, rows, channels, groups;
  /// Whether the mean and the variance are the running ones, and so do not depend on x.
  bool uses_running;
  const void* x;
  const void* weight;  // [channels]; may be null
  float* mean;         // [samples, channels], the same throughout a group
  float* inverse_std;  // likewise
  float* partials;     // workspace [shares(), samples, 2, channels]

  /// Kept short even with few channels, since a long sum in fp32 loses what follows an outlier.
  constexpr std::int64_t rows_per_share() const {
    return std::max(std::clamp<std::int64_t>(ceil_div(8192, channels), 32, 512),
                    ceil_div(rows, 1024));
  }
  constexpr std::int64_t shares() const { return ceil_div(rows, rows_per_share()); }
  constexpr std::int64_t share_size() const { return samples * 2 * channels; }
  /// One of three rows of a sample, at fractions that miss the corners of a batch's images.
  constexpr std::int64_t probe_row(std::int64_t sample, int which) const {
    return sample * rows + rows * (21 + 31 * which) / 101;
  }
};

/// y = (x - mean) * inverse_std * weight + bias + residual, perhaps with ReLU. The sums are of the
/// distance from an origin, which waits in `mean`, and of its square: sums of x itself would lose
/// the variance beside a large mean. So would an outlier as the origin, which is therefore the
/// median of the probe rows.
struct ChannelNormForward {
  ChannelNorm norm;
  const void* bias;      // may be null
  const void* residual;  // may be null
  void* y;
  bool relu;
  double eps, momentum = 0;
  // They may be null. Unless they are used, they are updated.
  float* running_mean = nullptr;
  float* running_variance = nullptr;
  std::int64_t* batches = nullptr;

  void cpu() const;
  void cuda(CudaStream& stream) const;

  /// From the totals to `mean` and `inverse_std`, for one of the samples' groups.
  RONDO_HOST_DEVICE void finish_group(std::int64_t index) const {
    if (norm.uses_running) {
      norm.mean[index] = running_mean[index];
      norm.inverse_std[index] = static_cast<float>(1 / ::sqrt(running_variance[index] + eps));
      return;
    }
    const std::int64_t size = norm.channels / norm.groups;
    const float* sums = norm.partials + index * size + index / norm.groups * norm.channels;
    float* means = norm.mean + index * size;
    const auto rows = static_cast<double>(norm.rows);
    double mean = 0;
    for (std::int64_t i = 0; i < size; ++i) mean += means[i] + sums[i] / rows;
    mean /= static_cast<double>(size);
    double squares = 0;
    for (std::int64_t i = 0; i < size; ++i) {
      const double shift = means[i] - mean;
      squares += sums[norm.channels + i] + shift * (2.0 * sums[i] + rows * shift);
    }
    if (squares < 0) squares = 0;
    const double inverse_std = 1 / ::sqrt(squares / (rows * static_cast<double>(size)) + eps);
    for (std::int64_t i = 0; i < size; ++i) {
      means[i] = static_cast<float>(mean);
      norm.inverse_std[index * size + i] = static_cast<float>(inverse_std);
    }
    if (running_mean == nullptr) return;
    const double keep = 1 - momentum;
    running_mean[index] = static_cast<float>(keep * running_mean[index] + momentum * mean);
    running_variance[index] =
        static_cast<float>(keep * running_variance[index] + momentum * squares / (rows - 1));
    if (index == 0 && batches != nullptr) ++*batches;
  }
};

/// With g for dy after ReLU's mask, and n for the normalised x, the sums are of g and of g * n.
/// dx = (g * weight - mean(g * weight) - n * mean(g * weight * n)) * inverse_std.
struct ChannelNormBackward {
  ChannelNorm norm;
  const void* dy;
  const void* y;  // null without ReLU
  void* dx;
  void* masked_dy;  // g, for the residual; may be null
  float* dweight;   // added to; may be null
  float* dbias;     // likewise
  float* means;     // workspace [samples, 2, channels], for the two in dx

  void cpu() const;
  void cuda(CudaStream& stream) const;

  /// From the totals to `means`, for one of the samples' groups. `weight_of` takes a channel.
  template <class WeightOf>
  constexpr void finish_group(std::int64_t index, const WeightOf& weight_of) const {
    const std::int64_t size = norm.channels / norm.groups;
    const std::int64_t channel = index % norm.groups * size;
    for (std::int64_t which = 0; which < 2; ++which) {
      const std::int64_t first = (index / norm.groups * 2 + which) * norm.channels + channel;
      double sum = 0;
      for (std::int64_t i = 0; i < size && !norm.uses_running; ++i)
        sum += double{norm.partials[first + i]} * weight_of(channel + i);
      for (std::int64_t i = 0; i < size; ++i)
        means[first + i] = static_cast<float>(sum / static_cast<double>(norm.rows * size));
    }
  }
};

/// Normalises each row of x [rows, width].
struct LayerNormForward {
  DType dtype;
  const void* x;
  const void* weight;  // [width]; may be null
  const void* bias;    // likewise
  void* y;
  float* statistics;  // [rows, 2]: the mean and the inverse standard deviation
  std::int64_t rows, width;
  float eps;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct LayerNormBackward {
  DType dtype;
  const void* x;
  const void* weight;
  const float* statistics;
  const void* dy;
  void* dx;
  float* dweight;   // added to; may be null
  float* dbias;     // likewise
  float* partials;  // workspace [partial_sums(rows), 2, width]
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
