#include <cfloat>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/cuda/exp.cuh"
#include "rondo/kernels/softmax.h"

// A row goes to whole warps along x, and a block takes several short rows along y. One pass finds a
// row's maximum and its sum together; the next finds the row in the cache.

namespace rondo {
namespace {

template <class T>
Grid grid_of_rows(std::int64_t rows, std::int64_t width) {
  constexpr int kPacksPerThread = 4;
  const unsigned threads =
      threads_for(ceil_div(width, kPacksPerThread * kPackSize<T>), kMaxThreadsInRows);
  const unsigned together = std::max(1U, kDefaultThreads / threads);
  return {ceil_div(rows, together), {threads, together}};
}

// A thread's share of its row. A spare row is empty, since its threads must still reduce.
template <class T>
struct RowShare {
  static constexpr int N = kPackSize<T>;
  std::int64_t row, width;

  __device__ RowShare(std::int64_t rows, std::int64_t full_width)
      : row(std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y),
        width(row < rows ? full_width : 0) {}

  __device__ Pack<T> load(const void* matrix, std::int64_t first) const {
    return Pack<T>::load(row_of<T>(matrix, row, width), first, width);
  }
  __device__ void store(void* matrix, std::int64_t first, const float (&values)[N]) const {
    Pack<T>::rounded(values).store(row_of<T>(matrix, row, width), first, width);
  }
  template <class Body>
  __device__ void for_each_pack(const Body& body) const {
    for (std::int64_t first = threadIdx.x * N; first < width; first += blockDim.x * N) body(first);
  }
};

struct Exponentials {
  float largest;
  float sum;  // of exp(x - largest)
};

template <class T, int N = kPackSize<T>>
__device__ Exponentials exponentials_of(const void* x, const RowShare<T>& share) {
  float most = -FLT_MAX;  // finite, so that a pack of -inf adds zeros
  float sum = 0;
  share.for_each_pack([&](std::int64_t first) {
    const Pack<T> pack = share.load(x, first);
    const int count = Pack<T>::inside(first, share.width);
    const float before = most;
#pragma unroll
    for (int i = 0; i < N; ++i) most = i < count ? fmaxf(most, pack[i]) : most;
    float terms = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) terms += i < count ? fast_exp(pack[i] - most) : 0;
    sum = (before == most ? sum : sum * fast_exp(before - most)) + terms;
  });
  const float largest = reduce_along_x(most, Max{}, -FLT_MAX);
  return {largest, reduce_along_x(most == largest ? sum : sum * fast_exp(most - largest), Add{})};
}

template <class T, int N = kPackSize<T>>
__global__ void softmax_forward(const SoftmaxForward op) {
  const RowShare<T> share(op.rows, op.width);
  const Exponentials found = exponentials_of(op.x, share);
  const float scale = op.is_log ? logf(found.sum) : 1 / found.sum;
  share.for_each_pack([&](std::int64_t first) {
    const Pack<T> x = share.load(op.x, first);
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float shifted = x[i] - found.largest;
      y[i] = op.is_log ? shifted - scale : fast_exp(shifted) * scale;
    }
    share.store(op.y, first, y);
  });
}

template <class T, int N = kPackSize<T>>
__global__ void softmax_backward(const SoftmaxBackward op) {
  const RowShare<T> share(op.rows, op.width);
  float sum = 0;
  share.for_each_pack([&](std::int64_t first) {
    const Pack<T> dy = share.load(op.dy, first);
    const Pack<T> y = op.is_log ? dy : share.load(op.y, first);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += op.is_log ? dy[i] : dy[i] * y[i];
  });
  sum = reduce_along_x(sum, Add{});
  share.for_each_pack([&](std::int64_t first) {
    const Pack<T> dy = share.load(op.dy, first);
    const Pack<T> y = share.load(op.y, first);
    float dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      dx[i] = op.is_log ? dy[i] - fast_exp(y[i]) * sum : y[i] * (dy[i] - sum);
    share.store(op.dx, first, dx);
  });
}

// 0 past the last class.
__device__ float weight_of(const ClassRows& op, std::int64_t index) {
  return index >= op.width ? 0 : op.weights != nullptr ? op.weights[index] : 1;
}

template <class T, int N = kPackSize<T>>
__global__ void class_loss_forward(const ClassLossForward kernel) {
  const ClassRows& op = kernel.op;
  const RowShare<T> share(op.rows, op.width);
  const Exponentials found = exponentials_of(op.x, share);
  float gaps = 0;
  float total_weight = 0;
  if (op.smoothing > 0) {
    share.for_each_pack([&](std::int64_t first) {
      const Pack<T> x = share.load(op.x, first);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float weight = weight_of(op, first + i);
        gaps += weight * (found.largest - x[i]);
        total_weight += weight;
      }
    });
    gaps = reduce_along_x(gaps, Add{});
    total_weight = reduce_along_x(total_weight, Add{});
  }
  if (threadIdx.x != 0 || share.row >= op.rows) return;
  const float gap =
      op.has_target(share.row) ? found.largest - share.load(op.x, op.targets[share.row])[0] : 0;
  kernel.store(share.row, {found.largest, logf(found.sum), gap, gaps, total_weight});
}

template <class T, int N = kPackSize<T>>
__global__ void class_loss_backward(const ClassLossBackward kernel) {
  const ClassRows& op = kernel.op;
  const RowShare<T> share(op.rows, op.width);
  if (share.row >= op.rows) return;
  const ClassRows::Summary summary = op.summaries[share.row];
  const float dloss = op.ignores(share.row) ? 0 : kernel.dlosses[share.row];
  const float target_mass = op.target_mass(share.row);
  const float spread = op.spread();
  const std::int32_t target = op.targets[share.row];
  share.for_each_pack([&](std::int64_t first) {
    const Pack<T> x = share.load(op.x, first);
    float dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float p = fast_exp(x[i] - summary.largest - summary.log_sum);
      const float mass = (op.weights != nullptr ? spread * weight_of(op, first + i) : spread) +
                         (target - first == i ? target_mass : 0);
      dx[i] = dloss * (summary.total_mass * p - mass);
    }
    share.store(kernel.dx, first, dx);
  });
}

}  // namespace

void SoftmaxForward::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "softmax", softmax_forward<T>, grid_of_rows<T>(rows, width), *this);
  });
}

void SoftmaxBackward::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "softmax's gradient", softmax_backward<T>, grid_of_rows<T>(rows, width),
                *this);
  });
}

void ClassLossForward::cuda(CudaStream& stream) const {
  with_cuda_type(op.dtype, [&]<class T>(T) {
    launch_grid(stream, "cross_entropy", class_loss_forward<T>, grid_of_rows<T>(op.rows, op.width),
                *this);
  });
}

void ClassLossBackward::cuda(CudaStream& stream) const {
  with_cuda_type(op.dtype, [&]<class T>(T) {
    launch_grid(stream, "cross_entropy's gradient", class_loss_backward<T>,
                grid_of_rows<T>(op.rows, op.width), *this);
  });
}

}  // namespace rondo
