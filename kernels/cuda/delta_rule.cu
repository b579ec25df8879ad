#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/delta_chunks.h"

// A block is a team, and takes units in turn. Its matrices are in a workspace that stays in the
// caches, since a state and its gradient alone outgrow shared memory. Products go through tiles of
// 64 x 64 in shared memory, of which each thread makes 4 x 4.

namespace rondo {
namespace {

constexpr int kTile = DeltaRule::kChunk;
constexpr int kDepth = 32;
constexpr int kOwn = 4;
constexpr int kThreads = kTile / kOwn * kTile / kOwn;
// Keeps rows aligned to 16 bytes, and spreads a column over the banks.
constexpr int kTileStride = kTile + 4;

class Block {
 public:
  template <class Step>
  __device__ static void each(int rows, int columns, const Step& step) {
    for (int row = threadIdx.x / kWarpSize; row < rows; row += kThreads / kWarpSize) {
      for (int column = threadIdx.x % kWarpSize; column < columns; column += kWarpSize)
        step(row, column);
    }
    __syncthreads();
  }

  template <class Term, class Use>
  __device__ static void sums(int rows, int columns, const Term& term, const Use& use) {
    for (int row = threadIdx.x / kWarpSize; row < rows; row += kThreads / kWarpSize) {
      float sum = 0;
      for (int column = threadIdx.x % kWarpSize; column < columns; column += kWarpSize)
        sum += term(row, column);
      sum = reduce_lanes(sum, Add{});
      if (threadIdx.x % kWarpSize == 0) use(row, sum);
    }
    __syncthreads();
  }

  __device__ static void multiply(int m, int n, int k, DeltaFactor a, DeltaFactor b, float* c,
                                  bool adds) {
    multiply_tiles(m, n, k, a.data, a.is_transposed ? 1 : a.stride, a.is_transposed ? a.stride : 1,
                   b.data, b.is_transposed ? b.stride : 1, b.is_transposed ? 1 : b.stride, c, adds);
  }

  // A thread substitutes in one column, with `a` in shared memory and 16 rows in registers.
  __device__ __noinline__ static void solve(const float* a, bool is_transposed, float* x, int rows,
                                            int columns) {
    constexpr int kRows = 16;
    float* lower = tiles();
    const auto index = [&](int step) { return is_transposed ? rows - 1 - step : step; };
    each((rows + kRows - 1) / kRows * kRows, (rows + kRows - 1) / kRows * kRows, [&](int i, int j) {
      const int at = is_transposed ? index(j) * rows + index(i) : i * rows + j;
      lower[i * kTileStride + j] = j < i && i < rows ? a[at] : 0;
    });
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      for (int first = 0; first < rows; first += kRows) {
        const float* factors = lower + first * kTileStride;
        float own[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          own[i] = first + i < rows ? x[index(first + i) * columns + column] : 0;
        for (int j = 0; j < first; ++j) {
          const float known = x[index(j) * columns + column];
#pragma unroll
          for (int i = 0; i < kRows; ++i) own[i] -= factors[i * kTileStride + j] * known;
        }
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
#pragma unroll
          for (int j = 0; j < i; ++j) own[i] -= factors[i * kTileStride + first + j] * own[j];
          if (first + i < rows) x[index(first + i) * columns + column] = own[i];
        }
      }
    }
    __syncthreads();
  }

  __device__ static void load(const void* from, DType dtype, std::int64_t stride, int rows,
                              int columns, float* to) {
    each(rows, columns, [&](int row, int column) {
      const std::int64_t at = row * stride + column;
      to[row * columns + column] = dtype == DType::fp32 ? static_cast<const float*>(from)[at]
                                   : dtype == DType::bf16
                                       ? float{static_cast<const __nv_bfloat16*>(from)[at]}
                                       : float{static_cast<const __half*>(from)[at]};
    });
  }

  __device__ static void store(const float* from, int rows, int columns, void* to, DType dtype,
                               std::int64_t stride) {
    each(rows, columns, [&](int row, int column) {
      const std::int64_t at = row * stride + column;
      const float value = from[row * columns + column];
      if (dtype == DType::fp32) static_cast<float*>(to)[at] = value;
      if (dtype == DType::bf16) static_cast<__nv_bfloat16*>(to)[at] = value;
      if (dtype == DType::fp16) static_cast<__half*>(to)[at] = value;
    });
  }

 private:
  __device__ static float* tiles() {
    __shared__ __align__(16) float floats[2 * kDepth * kTileStride];
    return floats;
  }

  // tile[depth][i] for `count` of a factor's rows or columns. Lanes follow whichever is contiguous.
  __device__ static void stage(float* tile, const float* from, int stride, int depth_stride,
                               int count, int depth) {
    const int padded = (count + kOwn - 1) / kOwn * kOwn;
    const bool is_along_depth = depth_stride == 1;
    for (int outer = threadIdx.x / kWarpSize; outer < (is_along_depth ? padded : depth);
         outer += kThreads / kWarpSize) {
      for (int inner = threadIdx.x % kWarpSize; inner < (is_along_depth ? depth : padded);
           inner += kWarpSize) {
        const int i = is_along_depth ? outer : inner;
        const int d = is_along_depth ? inner : outer;
        tile[d * kTileStride + i] = i < count ? from[i * stride + d * depth_stride] : 0;
      }
    }
  }

  __device__ __noinline__ static void multiply_tiles(int m, int n, int k, const float* a,
                                                     int a_stride, int a_depth_stride,
                                                     const float* b, int b_stride,
                                                     int b_depth_stride, float* c, bool adds) {
    float* left = tiles();
    float* right = left + kDepth * kTileStride;
    const int own_row = threadIdx.x / (kTile / kOwn) * kOwn;
    const int own_column = threadIdx.x % (kTile / kOwn) * kOwn;
    for (int top = 0; top < m; top += kTile) {
      for (int first = 0; first < n; first += kTile) {
        const int row = top + own_row;
        const int column = first + own_column;
        float sums[kOwn][kOwn] = {};
        for (int done = 0; done < k; done += kDepth) {
          const int depth = min(kDepth, k - done);
          stage(left, a + top * a_stride + done * a_depth_stride, a_stride, a_depth_stride,
                min(kTile, m - top), depth);
          stage(right, b + first * b_stride + done * b_depth_stride, b_stride, b_depth_stride,
                min(kTile, n - first), depth);
          __syncthreads();
          for (int d = 0; d < (row < m && column < n ? depth : 0); ++d) {
            const auto x = *reinterpret_cast<const float4*>(left + d * kTileStride + own_row);
            const auto y = *reinterpret_cast<const float4*>(right + d * kTileStride + own_column);
            const float xs[] = {x.x, x.y, x.z, x.w};
            const float ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
            for (int at = 0; at < kOwn * kOwn; ++at)
              sums[at / kOwn][at % kOwn] += xs[at / kOwn] * ys[at % kOwn];
          }
          __syncthreads();
        }
        if (row >= m || column >= n) continue;
#pragma unroll
        for (int at = 0; at < kOwn * kOwn; ++at) {
          if (row + at / kOwn >= m || column + at % kOwn >= n) continue;
          float& result = c[(row + at / kOwn) * n + column + at % kOwn];
          result = sums[at / kOwn][at % kOwn] + (adds ? result : 0);
        }
      }
    }
    __syncthreads();
  }
};

__global__ void __launch_bounds__(kThreads, 1) delta_rule_forward(const DeltaRuleForward kernel) {
  const DeltaRule& op = kernel.op;
  Block block;
  for (std::int64_t unit = blockIdx.x; unit < op.units(); unit += gridDim.x)
    DeltaChunks(op, block, op.workspace + blockIdx.x * op.team_floats(), unit).forward(kernel);
}

__global__ void __launch_bounds__(kThreads, 1) delta_rule_backward(const DeltaRuleBackward kernel) {
  const DeltaRule& op = kernel.op;
  Block block;
  for (std::int64_t unit = blockIdx.x; unit < op.units(); unit += gridDim.x)
    DeltaChunks(op, block, op.workspace + blockIdx.x * op.team_floats(), unit).backward(kernel);
}

}  // namespace

void DeltaRuleForward::cuda(CudaStream& stream) const {
  launch_grid(stream, "the delta rule", delta_rule_forward, {op.teams(), kThreads}, *this);
}

void DeltaRuleBackward::cuda(CudaStream& stream) const {
  launch_grid(stream, "the delta rule backward", delta_rule_backward, {op.teams(), kThreads},
              *this);
}

}  // namespace rondo
