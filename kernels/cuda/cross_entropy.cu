#include <cfloat>
#include <cmath>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/cross_entropy.h"
#include "rondo/kernels/cuda/exp.cuh"

// A block for each row. One pass finds the maximum and the sum of exponentials together. The
// gradient's pass then runs from the row's end, which is the likeliest to be in the cache still.

namespace rondo {
namespace {

// softmax(x) = exp(x - max) / sum.
struct Softmax {
  float max;
  float sum;
};

template <class T>
__device__ Softmax softmax_of(const T* logits, std::int64_t classes) {
  constexpr int N = kPackSize<T>;
  float max = -FLT_MAX;  // finite, so that logits of -inf make no NaN
  float sum = 0;
  for (std::int64_t column = threadIdx.x * N; column < classes; column += blockDim.x * N) {
    const auto pack = Pack<T>::load(logits, column, classes);
    const int count = Pack<T>::inside(column, classes);
    const float old_max = max;
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = i < count ? pack[i] : -INFINITY;
      max = fmaxf(max, values[i]);
    }
    sum *= fast_exp(old_max - max);
    for (const float value : values) sum += fast_exp(value - max);
  }
  const float row_max = reduce_along_x(max, Max{}, -FLT_MAX);
  return {row_max, reduce_along_x(sum * fast_exp(max - row_max), Add{})};
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) cross_entropy_rows(const CrossEntropyRows op) {
  constexpr int N = kPackSize<T>;
  const std::int64_t row = blockIdx.x;
  T* logits = row_of<T>(op.logits, row, op.stride);
  const std::int32_t target = op.targets[row];
  const Softmax softmax = softmax_of(logits, op.classes);
  if (threadIdx.x == 0) {
    const float logit = target >= 0 && target < op.classes ? float{logits[target]} : NAN;
    op.losses[row] = (softmax.max - logit) + logf(softmax.sum);
  }
  if (!op.write_gradient) return;
  __syncthreads();  // the target's logit has been read

  const float scale =
      op.scale * (op.upstream != nullptr ? op.upstream[row * op.upstream_stride] : 1);
  const float inverse_sum = 1 / softmax.sum;
  for (std::int64_t column = (ceil_div(op.classes, N) - 1 - threadIdx.x) * N; column >= 0;
       column -= blockDim.x * N) {
    const auto pack = Pack<T>::load(logits, column, op.classes);
    const int hot =
        target >= column && target < column + N ? static_cast<int>(target - column) : -1;
    float gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      gradient[i] =
          (fast_exp(pack[i] - softmax.max) * inverse_sum - (i == hot ? 1.0F : 0.0F)) * scale;
    }
    Pack<T>::rounded(gradient).store(logits, column, op.classes);
  }
}

__global__ void total_loss(const TotalLoss op) {
  const double sum = sum_in_block(op.losses, op.count);
  if (threadIdx.x == 0) *op.out = static_cast<float>(sum * op.scale);
}

}  // namespace

void CrossEntropyRows::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    const Grid grid{rows, threads_for(ceil_div(classes, kPackSize<T>), kMaxThreads)};
    launch_grid(stream, "cross-entropy", cross_entropy_rows<T>, grid, *this);
  });
}

void TotalLoss::cuda(CudaStream& stream) const {
  launch_grid(stream, "summing the loss", total_loss, {1, threads_for(count, kMaxThreads)}, *this);
}

}  // namespace rondo
