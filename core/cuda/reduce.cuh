#pragma once

#include "rondo/core/cuda/launch.cuh"

// Reductions in an order that the block's shape alone fixes. Every thread must take part.

namespace rondo {

constexpr unsigned kAllLanes = 0xFFFFFFFFU;

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over each run of `lanes` lanes, a power of two. All of them get the result.
template <class T, class Op>
__device__ T reduce_lanes(T value, Op op, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Over threadIdx.x, which spans whole warps, for each threadIdx.y. All threads get their result.
template <class T, class Op>
__device__ T reduce_along_x(T value, Op op, T identity = 0) {
  __shared__ T of_warp[kMaxThreads / kWarpSize];
  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
  value = reduce_lanes(value, op);
  if (warps == 1) return value;
  T* results = of_warp + threadIdx.y * warps;
  __syncthreads();  // the last call's results have been read
  if (lane == 0) results[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return reduce_lanes(lane < warps ? results[lane] : identity, op);
}

/// Sums each value over threadIdx.y, for each threadIdx.x. Threads of y = 0 get the results.
template <int N>
__device__ void sum_along_y(float (&values)[N]) {
  __shared__ float of_thread[kMaxThreads];
  if (blockDim.y == 1) return;
#pragma unroll
  for (float& value : values) {
    __syncthreads();  // the last value has been read
    of_thread[threadIdx.y * blockDim.x + threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.y != 0) continue;
#pragma unroll 1
    for (unsigned y = 1; y < blockDim.y; ++y) value += of_thread[y * blockDim.x + threadIdx.x];
  }
}

/// The sum of an array in double, by all the threads of a block of one dimension.
template <class T>
__device__ double sum_in_block(const T* values, std::int64_t count) {
  double sum = 0;
  for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += values[i];
  return reduce_along_x(sum, Add{});
}

}  // namespace rondo
