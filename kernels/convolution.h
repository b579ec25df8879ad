#pragma once

#include <algorithm>
#include <string>

#include "rondo/core/numeric.h"
#include "rondo/core/stream.h"

namespace rondo {

/// A convolution along the height or the width.
struct ConvAxis {
  std::int64_t in, taps, stride = 1, padding = 0, dilation = 1;

  constexpr std::int64_t span() const { return (taps - 1) * dilation + 1; }
  constexpr std::int64_t out() const { return (in + 2 * padding - span()) / stride + 1; }
  /// The input position that a tap of an output position reads, or -1 for padding.
  constexpr std::int64_t input_of(std::int64_t output, std::int64_t tap) const {
    const std::int64_t input = output * stride + tap * dilation - padding;
    return input >= 0 && input < in ? input : -1;
  }
  /// The output position that reads an input position with that tap, or -1 if none does.
  constexpr std::int64_t output_of(std::int64_t input, std::int64_t tap) const {
    const std::int64_t start = input + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < out() ? start / stride : -1;
  }
};

/// x [images, height.in, width.in, in_channels] and weight [out_channels, group_in(), height.taps,
/// width.taps] make y [images, height.out(), width.out(), out_channels]. No size is 0.
struct Conv {
  DType dtype;
  std::int64_t images, in_channels, out_channels, groups;
  ConvAxis height, width;
  void* workspace = nullptr;
  std::int64_t workspace_bytes = 0;

  constexpr std::int64_t group_in() const { return in_channels / groups; }
  constexpr std::int64_t group_out() const { return out_channels / groups; }
  constexpr std::int64_t taps() const { return height.taps * width.taps; }
  constexpr std::int64_t in_pixels() const { return images * height.in * width.in; }
  constexpr std::int64_t out_pixels() const { return images * height.out() * width.out(); }
  constexpr std::int64_t weights() const { return out_channels * group_in() * taps(); }
  double flops() const { return 2.0 * out_pixels() * weights(); }

  /// The CPU keeps weights and their gradients in fp32 matrices, padded to a multiple of this.
  static constexpr std::int64_t kColumnMultiple = 64;
  /// Into how many parts the CPU cuts the pixels for the weights' gradient, when the weights alone
  /// would make too few tasks.
  constexpr std::int64_t gradient_slices() const {
    constexpr std::int64_t kWantedSums = 1 << 19;
    constexpr std::int64_t kMinPixels = 512;
    return std::clamp<std::int64_t>(std::min(kWantedSums / weights(), out_pixels() / kMinPixels), 1,
                                    32);
  }
};

enum class ConvPass { forward, backward_data, backward_weight };

/// What a pass needs on any kind of device, since the planner measures on none of them.
std::int64_t conv_workspace_bytes(const Conv& conv, ConvPass pass);

/// Loads cuDNN, or says why a GPU cannot convolve.
std::string cudnn_problem();

struct ConvForward {
  Conv conv;
  const void* x;
  const void* weight;
  const void* bias;  // may be null
  void* y;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return conv.flops(); }
};

struct ConvBackwardData {
  Conv conv;
  const void* dy;
  const void* weight;
  void* dx;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return conv.flops(); }
};

/// Adds to dweight. cuDNN first rounds the gradient to the dtype.
struct ConvBackwardWeight {
  Conv conv;
  const void* x;
  const void* dy;
  float* dweight;

  void cpu() const;
  void cuda(CudaStream& stream) const;
  double flops() const { return conv.flops(); }
};

}  // namespace rondo
