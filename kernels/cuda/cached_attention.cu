#include <cfloat>
#include <cmath>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/attention.h"

// A block for each token and head. Its warps take the keys in turns of four, each with a running
// softmax of its own, and a lane stands for every 32nd element of a head.

namespace rondo {
namespace {

constexpr int kWarps = 16;
constexpr int kKeysAtOnce = 4;
constexpr int kLaneColumns = kMaxHeadSize / kWarpSize;

template <class T>
__device__ void load_head(float (&values)[kLaneColumns], const T* head, int size) {
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    const int column = c * kWarpSize + threadIdx.x;
    values[c] = column < size ? static_cast<float>(head[column]) : 0;
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize) cached_attention(const CachedAttention op) {
  __shared__ float maxima[kWarps];
  __shared__ float totals[kWarps];
  __shared__ float outs[kWarps][kMaxHeadSize];
  const int token = blockIdx.x / op.heads.query;
  const int head = blockIdx.x % op.heads.query;
  const int size = op.heads.size;
  const std::int64_t stride = 2 * size * op.heads.key_value;
  const int count = min(op.positions[token] + 1, op.window);
  const T* keys = row_of<T>(op.cache, op.slots[token] + 1 - count, stride) +
                  head / (op.heads.query / op.heads.key_value) * size;
  float query[kLaneColumns];
  load_head(query, row_of<T>(op.qkv, token, op.heads.qkv_width()) + head * size, size);

  const bool has_sink = op.sinks != nullptr && threadIdx.y == 0;
  float max = has_sink ? static_cast<float>(static_cast<const T*>(op.sinks)[head]) : -FLT_MAX;
  float total = has_sink ? 1 : 0;
  float out[kLaneColumns] = {};
  for (int first = threadIdx.y * kKeysAtOnce; first < count; first += kWarps * kKeysAtOnce) {
    float key[kKeysAtOnce][kLaneColumns];
    float value[kKeysAtOnce][kLaneColumns];
#pragma unroll
    for (int j = 0; j < kKeysAtOnce; ++j) {
      load_head(key[j], keys + (first + j) * stride, first + j < count ? size : 0);
      load_head(value[j], keys + (first + j) * stride + stride / 2, first + j < count ? size : 0);
    }
#pragma unroll
    for (int j = 0; j < kKeysAtOnce; ++j) {
      if (first + j >= count) break;
      float dot = 0;
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) dot += query[c] * key[j][c];
      const float score = __fmul_rn(reduce_lanes(dot, Add{}), op.scale);
      const float new_max = fmaxf(max, score);
      const float rescale = expf(max - new_max);
      const float weight = expf(score - new_max);
      max = new_max;
      total = total * rescale + weight;
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) out[c] = out[c] * rescale + weight * value[j][c];
    }
  }

  if (threadIdx.x == 0) {
    maxima[threadIdx.y] = max;
    totals[threadIdx.y] = total;
  }
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) outs[threadIdx.y][c * kWarpSize + threadIdx.x] = out[c];
  __syncthreads();
  const int column = threadIdx.y * kWarpSize + threadIdx.x;
  if (column >= size) return;
  for (const float other : maxima) max = fmaxf(max, other);
  float sum = 0;
  total = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    const float rescale = expf(maxima[warp] - max);
    total += totals[warp] * rescale;
    sum += outs[warp][column] * rescale;
  }
  row_of<T>(op.out, blockIdx.x, size)[column] = static_cast<T>(sum / total);
}

}  // namespace

void CachedAttention::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "cached attention", cached_attention<T>,
                {tokens * heads.query, dim3(kWarpSize, kWarps)}, *this);
  });
}

}  // namespace rondo
