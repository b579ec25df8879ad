#pragma once

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/cuda/attention.cuh"

// Attention in fp32 without tensor cores, for any head size. A block owns 16 rows, four for each
// warp, and streams the rows that they meet through shared memory, 32 at a time. For scores a lane
// stands for one streamed row; for weighted sums of rows it stands for every 32nd column.

namespace rondo::plain {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 4;
constexpr int kOwnRows = kWarps * kWarpRows;
constexpr int kStreamedRows = kWarpSize;
constexpr int kLaneColumns = kMaxHeadSize / kWarpSize;
constexpr int kQuad = kPackSize<float>;

/// A number for each of the warp's rows.
using Scores = float[kWarpRows];
/// A lane's columns of the warp's rows.
using Sums = float[kWarpRows][kLaneColumns];

/// Rows in shared memory, widened to fp32 and padded with zeros.
struct SharedRows {
  float4* data;
  int size;

  /// In quads. It is odd, so that lanes that read different rows use different banks.
  __host__ __device__ static int stride(int size) { return (size + kQuad - 1) / kQuad | 1; }

  /// Those from `first` on, of all the block's rows.
  __device__ static SharedRows at(int first, int size) {
    extern __shared__ float4 shared_rows[];
    return {shared_rows + first * stride(size), size};
  }

  __device__ float4* operator[](int row) const { return data + row * stride(size); }

  template <class T>
  __device__ void load(const StridedRows<const T>& head, int first, int count) const {
    for (int i = threadIdx.y * kWarpSize + threadIdx.x; i < count * stride(size); i += kThreads) {
      const int row = first + i / stride(size);
      const auto quad =
          Pack<T, kQuad>::load(head[row], i % stride(size) * kQuad, row < head.length ? size : 0);
      data[i] = {quad[0], quad[1], quad[2], quad[3]};
    }
  }
};

inline Grid grid_of_tiles(const Attention& op, TileOf kind, int shared_rows) {
  return {Tile::blocks(op, kind, kOwnRows), dim3(kWarpSize, kWarps),
          shared_rows * SharedRows::stride(op.heads.size) * sizeof(float4)};
}

/// The warp's row `r`, among the block's.
__device__ inline int own_row(int r) { return threadIdx.y * kWarpRows + r; }

/// The dot products of the warp's rows with the lane's streamed row.
__device__ inline void dot_rows(Scores& dots, SharedRows own, SharedRows streamed) {
  for (float& dot : dots) dot = 0;
  for (int quad = 0; quad * kQuad < own.size; ++quad) {
    const float4 b = streamed[threadIdx.x][quad];
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 a = own[own_row(r)][quad];
      dots[r] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    }
  }
}

/// Adds the streamed rows, each times the weights that its lane holds.
__device__ inline void add_weighted_rows(Sums& sums, const Scores& weights, SharedRows streamed) {
#pragma unroll 1
  for (int row = 0; row < kStreamedRows; ++row) {
    Scores weight;
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) weight[r] = __shfl_sync(kAllLanes, weights[r], row);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      const int column = c * kWarpSize + threadIdx.x;
      if (column >= streamed.size) break;
      const float value = reinterpret_cast<const float*>(streamed[row])[column];
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) sums[r][c] += weight[r] * value;
    }
  }
}

template <class T>
__device__ void store_rows(const Sums& sums, const StridedRows<T>& head, int first, int size) {
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const int row = first + own_row(r);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      const int column = c * kWarpSize + threadIdx.x;
      if (row < head.length && column < size) head[row][column] = static_cast<T>(sums[r][c]);
    }
  }
}

}  // namespace rondo::plain
