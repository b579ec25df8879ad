#include "rondo/kernels/cuda/swizzled_rows.cuh"
#include "rondo/kernels/expert_linear.h"

// cuBLAS wants each group's size on the host, which would make it wait for the router in every
// layer. These kernels find the sizes on the device, and take all groups in one launch.
//
// A block makes one tile of one group's result, and sums along k in order. On tensor cores a tile
// is 128 x 128, of which each of eight warps takes 64 x 32. The factors come 64 deep into two
// buffers, one of which fills while the other is multiplied. Whatever that cannot take, such as
// fp32, goes through tiles of 32 x 32.

namespace rondo {
namespace {

// c [m, n] = a [m, k] b [k, n] for the part of a group's result that starts at one block's tile.
template <class T, class C>
struct TileProblem {
  const T* a;
  const T* b;
  C* c;
  const T* bias;
  int a_stride, b_stride, c_stride;
  int m, n, k;  // m is not above 0 for a block that has no work
  bool accumulate;

  __device__ void finish(int row, int column, float sum) const {
    if (row >= m || column >= n) return;
    C& element = c[std::int64_t{row} * c_stride + column];
    if (bias != nullptr) sum += static_cast<float>(bias[column]);
    element = static_cast<C>(accumulate ? sum + static_cast<float>(element) : sum);
  }

  // The same for an even column and the next, where n is even.
  __device__ void finish(int row, int column, float first, float second) const {
    if (row >= m || column >= n) return;
    C* pair = c + std::int64_t{row} * c_stride + column;
    if constexpr (std::is_same_v<C, float>) {
      const float2 before = *reinterpret_cast<float2*>(pair);
      *reinterpret_cast<float2*>(pair) = {before.x + first, before.y + second};
    } else {
      for (const T* more : {bias != nullptr ? bias + column : nullptr,
                            static_cast<const T*>(accumulate ? pair : nullptr)}) {
        if (more == nullptr) continue;
        first += static_cast<float>(more[0]);
        second += static_cast<float>(more[1]);
      }
      *reinterpret_cast<std::uint32_t*>(pair) = round_pair<T>(first, second);
    }
  }
};

// The grid has a slot for every tile of rows that there might be, as in attention.
std::int64_t blocks_of(const GroupedMatmul& op, int side) {
  return (op.groups.most_rows / side + op.groups.count) * ceil_div(op.n, side);
}

template <class T>
__device__ TileProblem<T, T> problem_of(const GroupedMatmul& op, int side) {
  const std::int32_t* offsets = op.groups.offsets;
  const int n = op.n;
  const int k = op.k;
  const int across = (n + side - 1) / side;
  const int slot = blockIdx.x / across;
  const int column = blockIdx.x % across * side;
  const auto first_slot = [&](int group) { return (offsets[group] - offsets[0]) / side + group; };
  int group = 0;
  for (int end = op.groups.count; end - group > 1;) {
    const int middle = group + (end - group) / 2;
    (first_slot(middle) <= slot ? group : end) = middle;
  }
  const int row = offsets[group] + (slot - first_slot(group)) * side;
  return {.a = row_of<T>(op.a, row, k),
          .b = row_of<T>(op.b, group, op.n * op.k) + column * (op.b_transposed ? op.k : 1),
          .c = row_of<T>(op.c, row, n) + column,
          .bias = op.bias != nullptr ? row_of<T>(op.bias, group, n) + column : nullptr,
          .a_stride = k,
          .b_stride = op.b_transposed ? k : n,
          .c_stride = n,
          .m = offsets[group + 1] - row,
          .n = n - column,
          .k = k,
          .accumulate = op.accumulate};
}

std::int64_t blocks_of(const GroupedGradient& op, int side) {
  return op.groups.count * ceil_div(op.m, side) * ceil_div(op.n, side);
}

template <class T>
__device__ TileProblem<T, float> problem_of(const GroupedGradient& op, int side) {
  const int m = op.m;
  const int n = op.n;
  const int across = (n + side - 1) / side;
  const int down = (m + side - 1) / side;
  const int group = blockIdx.x / across / down;
  const int row = blockIdx.x / across % down * side;
  const int column = blockIdx.x % across * side;
  const int first = op.groups.offsets[group];
  const int k = op.groups.offsets[group + 1] - first;
  return {.a = row_of<T>(op.a, first, m) + row,
          .b = row_of<T>(op.b, first, n) + column,
          .c = op.c + (group * op.m + row) * n + column,
          .bias = nullptr,
          .a_stride = m,
          .b_stride = n,
          .c_stride = n,
          .m = k > 0 ? m - row : 0,
          .n = n - column,
          .k = k,
          .accumulate = true};
}

constexpr int kSide = 128;
constexpr int kDepth = 64;
constexpr int kWarpRows = 64;
constexpr int kWarpColumns = 32;
constexpr int kThreads = kSide / kWarpRows * (kSide / kWarpColumns) * kWarpSize;
constexpr int kSharedBytes = 4 * kSide * kDepth * 2;

// A factor's share of one step, as it is stored: with k along its rows, or down its columns.
template <class T, bool kAlongRows>
struct FactorTile {
  static constexpr int kRows = kAlongRows ? kSide : kDepth;

  __device__ explicit FactorTile(int number) : rows(number * kRows) {}

  __device__ void load_async(const T* data, int stride, int size, int first_k, int k) const {
    if constexpr (kAlongRows) {
      rows.template load_async<kRows, kThreads>({data + first_k, stride, size}, 0, k - first_k);
    } else {
      rows.template load_async<kRows, kThreads>({data, stride, k}, first_k, size);
    }
  }
  __device__ Fragment left(int i, int k) const {
    return kAlongRows ? rows.left(i, k) : rows.left_transposed(k, i);
  }
  __device__ Fragment right(int k, int j) const {
    return kAlongRows ? rows.right_transposed(j, k) : rows.right(k, j);
  }

  SwizzledRows<T, kAlongRows ? kDepth : kSide> rows;
};

template <class T, class Op, bool kATransposed, bool kBTransposed>
__global__ void __launch_bounds__(kThreads) multiply_on_tensor_cores(const Op op) {
  using A = FactorTile<T, !kATransposed>;
  using B = FactorTile<T, kBTransposed>;
  const auto problem = problem_of<T>(op, kSide);
  if (problem.m <= 0) return;
  const int warp = threadIdx.x / kWarpSize;
  const int top = warp / (kSide / kWarpColumns) * kWarpRows;
  const int left = warp % (kSide / kWarpColumns) * kWarpColumns;
  const auto load_step = [&](int first_k, int buffer) {
    A(2 * buffer).load_async(problem.a, problem.a_stride, problem.m, first_k, problem.k);
    B(2 * buffer + 1).load_async(problem.b, problem.b_stride, problem.n, first_k, problem.k);
  };

  Accumulator<kWarpRows, kWarpColumns> sums;
  load_step(0, 0);
  for (int first_k = 0, buffer = 0; first_k < problem.k; first_k += kDepth, buffer ^= 1) {
    await_copies();  // this buffer is full, and the other is free
    if (first_k + kDepth < problem.k) load_step(first_k + kDepth, buffer ^ 1);
    if (top >= problem.m || left >= problem.n) continue;
#pragma unroll
    for (int k = 0; k < kDepth / kFragmentSize; ++k) {
      Fragment b[kWarpColumns / kFragmentSize];
#pragma unroll
      for (int j = 0; j < kWarpColumns / kFragmentSize; ++j)
        b[j] = B(2 * buffer + 1).right(k, left / kFragmentSize + j);
#pragma unroll
      for (int i = 0; i < kWarpRows / kFragmentSize; ++i) {
        const Fragment a = A(2 * buffer).left(top / kFragmentSize + i, k);
#pragma unroll
        for (int j = 0; j < kWarpColumns / kFragmentSize; ++j)
          sums.template add_product<T>(i, j, a, b[j]);
      }
    }
  }
  sums.for_each([&](int r, int c) {
    if (c % 2 == 0)
      problem.finish(top + sums.row(r), left + sums.column(c), sums(r, c), sums(r, c + 1));
  });
}

constexpr int kPlainSide = kWarpSize;
constexpr int kPlainWarps = 4;
constexpr int kPlainWarpRows = kPlainSide / kPlainWarps;

using PlainTile = float[kPlainSide][kPlainSide + 1];

// A warp reads along what is contiguous, and the tile comes out as the factor [rows, columns].
template <class T>
__device__ void load_plain(PlainTile& tile, const T* data, std::int64_t stride, bool transposed,
                           int rows, int columns) {
  for (int line = threadIdx.y; line < kPlainSide; line += kPlainWarps) {
    const int row = transposed ? threadIdx.x : line;
    const int column = transposed ? line : threadIdx.x;
    tile[row][column] =
        row < rows && column < columns ? static_cast<float>(data[line * stride + threadIdx.x]) : 0;
  }
}

template <class T, class Op>
__global__ void multiply_plainly(const Op op, bool a_transposed, bool b_transposed) {
  __shared__ PlainTile a;
  __shared__ PlainTile b;
  const auto problem = problem_of<T>(op, kPlainSide);
  if (problem.m <= 0) return;
  const int top = threadIdx.y * kPlainWarpRows;
  float sums[kPlainWarpRows] = {};
  for (std::int64_t first_k = 0; first_k < problem.k; first_k += kPlainSide) {
    const int depth = min(problem.k - static_cast<int>(first_k), kPlainSide);
    __syncthreads();  // the last tiles have been used
    load_plain(a, problem.a + first_k * (a_transposed ? problem.a_stride : 1), problem.a_stride,
               a_transposed, problem.m, depth);
    load_plain(b, problem.b + first_k * (b_transposed ? 1 : problem.b_stride), problem.b_stride,
               b_transposed, depth, problem.n);
    __syncthreads();
    for (int k = 0; k < depth && top < problem.m; ++k) {
#pragma unroll
      for (int r = 0; r < kPlainWarpRows; ++r) sums[r] += a[top + r][k] * b[k][threadIdx.x];
    }
  }
#pragma unroll
  for (int r = 0; r < kPlainWarpRows; ++r) problem.finish(top + r, threadIdx.x, sums[r]);
}

// `width` is the one beside op.n.
template <bool kATransposed, bool kBTransposed, class Op>
void multiply_groups(CudaStream& stream, const Op& op, std::int64_t width) {
  constexpr const char* kName = "the experts' product";
  if (op.groups.most_rows == 0) return;
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  };
  with_cuda_type(op.dtype, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, float>) {
      if (op.n % 8 == 0 && width % 8 == 0 && is_aligned(op.a) && is_aligned(op.b) &&
          is_aligned(op.c)) {
        return launch_grid(stream, kName,
                           multiply_on_tensor_cores<T, Op, kATransposed, kBTransposed>,
                           {blocks_of(op, kSide), kThreads, kSharedBytes}, op);
      }
    }
    launch_grid(stream, kName, multiply_plainly<T, Op>,
                {blocks_of(op, kPlainSide), dim3(kPlainSide, kPlainWarps)}, op, kATransposed,
                kBTransposed);
  });
}

// A thread for each group and column.
template <class T>
__global__ void sum_rows_of_groups(const GroupedRowSums op) {
  const std::int64_t group = thread_index() / op.width;
  if (group >= op.groups.count) return;
  const std::int64_t column = thread_index() - group * op.width;
  float sum = 0;
#pragma unroll 8
  for (int row = op.groups.offsets[group], end = op.groups.offsets[group + 1]; row < end; ++row)
    sum += static_cast<float>(row_of<T>(op.rows, row, op.width)[column]);
  op.sums[thread_index()] += sum;
}

}  // namespace

void GroupedMatmul::cuda(CudaStream& stream) const {
  b_transposed ? multiply_groups<false, true>(stream, *this, k)
               : multiply_groups<false, false>(stream, *this, k);
}

void GroupedGradient::cuda(CudaStream& stream) const {
  multiply_groups<true, false>(stream, *this, m);
}

void GroupedRowSums::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "the experts' bias gradient", sum_rows_of_groups<T>,
                grid_of_threads(groups.count * width), *this);
  });
}

}  // namespace rondo
