#include "rondo/core/arena.h"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/convolution.h"
#include "rondo/kernels/cuda/cudnn.h"
#include "rondo/kernels/linear.h"

// cuDNN wants the weights with their channels last, so each pass keeps them, or their gradient, in
// that order at the start of the workspace. For a shape that cuDNN has no deterministic algorithm
// for, plain loops give the result, slowly.

namespace rondo {
namespace {

// Where element `index` of [out, in, tap] lies in [out, tap, in].
__device__ std::int64_t channels_last_index(const Conv& conv, std::int64_t index) {
  const std::int64_t within = index % (conv.group_in() * conv.taps());
  const auto channel = static_cast<unsigned>(within) / static_cast<unsigned>(conv.taps());
  return index - within + (within - channel * conv.taps()) * conv.group_in() + channel;
}

template <class T>
__global__ void put_channels_last(const Conv conv, const T* weight) {
  const std::int64_t index = thread_index();
  if (index >= conv.weights()) return;
  static_cast<T*>(conv.workspace)[channels_last_index(conv, index)] = weight[index];
}

template <class T>
__global__ void add_channels_first(const Conv conv, float* dweight) {
  const std::int64_t index = thread_index();
  if (index >= conv.weights()) return;
  const T* gradient = static_cast<const T*>(conv.workspace);
  dweight[index] += static_cast<float>(gradient[channels_last_index(conv, index)]);
}

struct Pixel {
  std::int64_t image, row, column;
};

__device__ Pixel pixel_at(std::int64_t index, std::int64_t height, std::int64_t width) {
  return {index / width / height, index / width % height, index % width};
}

// A thread for each element of the target: y, or dx if `is_back`.
template <class T>
__global__ void convolve_plainly(const Conv conv, bool is_back, const T* source, const T* weight,
                                 const T* bias, T* target) {
  const ConvAxis& height = conv.height;
  const ConvAxis& width = conv.width;
  const std::int64_t targets = is_back ? conv.group_in() : conv.group_out();
  const std::int64_t sources = is_back ? conv.group_out() : conv.group_in();
  const std::int64_t index = thread_index() / (conv.groups * targets);
  if (index >= (is_back ? conv.in_pixels() : conv.out_pixels())) return;
  const std::int64_t channel = thread_index() % (conv.groups * targets);
  const std::int64_t group = channel / targets;
  const Pixel pixel =
      is_back ? pixel_at(index, height.in, width.in) : pixel_at(index, height.out(), width.out());
  const std::int64_t weight_step = is_back ? targets * conv.taps() : conv.taps();
  weight +=
      (is_back ? group * sources * targets + channel % targets : channel * sources) * conv.taps();
  float sum = 0;
#pragma unroll 1
  for (std::int64_t tap = 0; tap < conv.taps(); ++tap) {
    const std::int64_t down = tap / width.taps;
    const std::int64_t across = tap % width.taps;
    const std::int64_t row =
        is_back ? height.output_of(pixel.row, down) : height.input_of(pixel.row, down);
    const std::int64_t column =
        is_back ? width.output_of(pixel.column, across) : width.input_of(pixel.column, across);
    if (row < 0 || column < 0) continue;
    const std::int64_t at = is_back ? (pixel.image * height.out() + row) * width.out() + column
                                    : (pixel.image * height.in + row) * width.in + column;
    const T* values = source + (at * conv.groups + group) * sources;
    for (std::int64_t i = 0; i < sources; ++i)
      sum += static_cast<float>(values[i]) * static_cast<float>(weight[i * weight_step + tap]);
  }
  target[thread_index()] = T(bias != nullptr ? sum + static_cast<float>(bias[channel]) : sum);
}

// A block for each weight.
template <class T>
__global__ void weight_gradient_plainly(const Conv conv, const T* x, const T* dy, float* dweight) {
  const std::int64_t tap = blockIdx.x % conv.taps();
  const std::int64_t filter = blockIdx.x / conv.taps() / conv.group_in();
  const std::int64_t channel =
      filter / conv.group_out() * conv.group_in() + blockIdx.x / conv.taps() % conv.group_in();
  float sum = 0;
#pragma unroll 1
  for (std::int64_t index = threadIdx.x; index < conv.out_pixels(); index += blockDim.x) {
    const Pixel pixel = pixel_at(index, conv.height.out(), conv.width.out());
    const std::int64_t row = conv.height.input_of(pixel.row, tap / conv.width.taps);
    const std::int64_t column = conv.width.input_of(pixel.column, tap % conv.width.taps);
    if (row < 0 || column < 0) continue;
    const std::int64_t at = (pixel.image * conv.height.in + row) * conv.width.in + column;
    sum += static_cast<float>(x[at * conv.in_channels + channel]) *
           static_cast<float>(dy[index * conv.out_channels + filter]);
  }
  sum = reduce_along_x(sum, Add{});
  if (threadIdx.x == 0) dweight[blockIdx.x] += sum;
}

// With the part of the workspace that follows the weights.
Conv for_cudnn(Conv conv) {
  const std::int64_t used = round_up(conv.weights() * size_of(conv.dtype), kAlignment);
  conv.workspace = static_cast<std::byte*>(conv.workspace) + used;
  conv.workspace_bytes -= used;
  return conv;
}

void convolve(CudaStream& stream, const Conv& conv, ConvPass pass, const void* source,
              const void* weight, const void* bias, void* target) {
  const bool is_back = pass == ConvPass::backward_data;
  with_cuda_type(conv.dtype, [&]<class T>(T) {
    launch_grid(stream, "conv2d's weights", put_channels_last<T>, grid_of_threads(conv.weights()),
                conv, static_cast<const T*>(weight));
    if (bias != nullptr)
      BiasForward{conv.dtype, bias, target, conv.out_pixels(), conv.out_channels}.cuda(stream);
    if (convolve_in_cudnn(stream, for_cudnn(conv), pass, is_back ? target : source, conv.workspace,
                          is_back ? source : target, bias != nullptr)) {
      return;
    }
    const std::int64_t elements =
        is_back ? conv.in_pixels() * conv.in_channels : conv.out_pixels() * conv.out_channels;
    launch_grid(stream, "conv2d", convolve_plainly<T>, grid_of_threads(elements), conv, is_back,
                static_cast<const T*>(source), static_cast<const T*>(weight),
                static_cast<const T*>(bias), static_cast<T*>(target));
  });
}

}  // namespace

void ConvForward::cuda(CudaStream& stream) const {
  convolve(stream, conv, ConvPass::forward, x, weight, bias, y);
}

void ConvBackwardData::cuda(CudaStream& stream) const {
  convolve(stream, conv, ConvPass::backward_data, dy, weight, nullptr, dx);
}

void ConvBackwardWeight::cuda(CudaStream& stream) const {
  const bool is_made =
      convolve_in_cudnn(stream, for_cudnn(conv), ConvPass::backward_weight, x, conv.workspace, dy);
  with_cuda_type(conv.dtype, [&]<class T>(T) {
    if (is_made) {
      launch_grid(stream, "conv2d backward", add_channels_first<T>, grid_of_threads(conv.weights()),
                  conv, dweight);
    } else {
      launch_grid(stream, "conv2d backward", weight_gradient_plainly<T>,
                  {conv.weights(), threads_for(conv.out_pixels(), kDefaultThreads)}, conv,
                  static_cast<const T*>(x), static_cast<const T*>(dy), dweight);
    }
  });
}

}  // namespace rondo
