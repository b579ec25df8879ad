#pragma once

#include <cstdint>
#include <optional>

#include "rondo/core/buffer.h"
#include "rondo/core/tensor.h"

// Convolution, normalisation and pooling, on the terms of ops.h. Channels come last: a batch of
// images is [batch, height, width, channels]. Weights have PyTorch's shapes.

namespace rondo {

/// A height and a width, or one number for both.
struct Size2d {
  constexpr Size2d(std::int64_t both) : height(both), width(both) {}
  constexpr Size2d(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}

  std::int64_t height, width;
};

struct Conv2dOptions {
  Size2d stride = 1;
  /// Zeros on each side.
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
};

/// Convolves images with weight [out, channels / groups, height, width], and adds bias [out] if
/// there is one. On a GPU it needs cuDNN.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {});

/// What `batch_norm` keeps. Either the mean and the variance are there, or nothing is.
struct RunningStatistics {
  /// fp32 [channels]
  Buffer mean = {};
  Buffer variance = {};
  /// One int64 with no dimension, which counts the updates. It may be left out.
  Buffer batches = {};
};

struct BatchNormOptions {
  /// By default this_pass::is_training().
  std::optional<bool> training = {};
  double momentum = 0.1;
  double eps = 1e-5;
  /// What often follows, done in the same pass over memory: adding a tensor of x's shape, and ReLU.
  Tensor residual = {};
  bool relu = false;
};

/// Normalises each channel of x [..., channels]. Training uses the micro-batch's own mean and
/// variance, and moves the running ones towards them; otherwise the running ones are used, if there
/// are any. `weight` and `bias` are [channels], and each may be left out.
Tensor batch_norm(const Tensor& x, const RunningStatistics& running, const Tensor& weight = {},
                  const Tensor& bias = {}, const BatchNormOptions& options = {});

/// Normalises each of `groups` runs of channels, in each sample of x [batch, ..., channels].
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

/// Normalises over the last dimensions, which must be `normalized_shape`, as `weight` and `bias`
/// must be if they are there.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

struct Pool2dOptions {
  /// 0 stands for the kernel's size.
  Size2d stride = 0;
  /// At most half the kernel's size.
  Size2d padding = 0;
  /// Whether an average counts the padding's zeros.
  bool count_include_pad = true;
};

/// The gradient goes to the first of a window's largest elements. A NaN counts as the largest.
Tensor max_pool2d(const Tensor& x, Size2d kernel_size, const Pool2dOptions& options = {});
Tensor avg_pool2d(const Tensor& x, Size2d kernel_size, const Pool2dOptions& options = {});
/// Averages over windows that divide each image as evenly as they can.
Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size);

}  // namespace rondo
