#include "rondo/core/cuda/pack.cuh"
#include "rondo/kernels/pooling.h"

// A thread for each pack of channels of each pixel that is written. A block stays within one line
// of an image, so that a thread finds its place with 32-bit arithmetic.

namespace rondo {
namespace {

constexpr int kThreads = 128;

template <class T>
constexpr std::int64_t blocks_per_line(const Pool& pool, int width) {
  return ceil_div(width * ceil_div(pool.channels, kPackSize<T>), kThreads);
}

struct Place {
  std::int64_t image, channel;
  int row, column;  // the column is past the last for spare threads
};

template <class T>
__device__ Place own_place(const Pool& pool, unsigned height, int width) {
  const auto blocks = static_cast<unsigned>(blocks_per_line<T>(pool, width));
  const auto packs = static_cast<unsigned>(ceil_div(pool.channels, kPackSize<T>));
  const unsigned line = blockIdx.x / blocks;
  const unsigned pack = blockIdx.x % blocks * kThreads + threadIdx.x;
  return {line / height, std::int64_t{pack % packs} * kPackSize<T>, static_cast<int>(line % height),
          static_cast<int>(pack / packs)};
}

template <class T>
__global__ void pool_forward(const PoolForward op) {
  constexpr int N = kPackSize<T>;
  const Pool& pool = op.pool;
  const Place own = own_place<T>(pool, pool.height.out, pool.width.out);
  if (own.column >= pool.width.out) return;
  const Interval rows = pool.height.window(own.row);
  const Interval columns = pool.width.window(own.column);
  const bool is_max = pool.kind == PoolKind::max;
  float y[N], winners[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    y[i] = is_max ? -INFINITY : 0;
    winners[i] = pool.place(rows.begin, columns.begin, own.row, own.column);
  }
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int column = columns.begin; column < columns.end; ++column) {
      const std::int64_t pixel = (own.image * pool.height.in + row) * pool.width.in + column;
      const auto x =
          Pack<T>::load(row_of<T>(op.x, pixel, pool.channels), own.channel, pool.channels);
      const float place = pool.place(row, column, own.row, own.column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool wins = x[i] > y[i] || isnan(x[i]);
        winners[i] = wins ? place : winners[i];
        y[i] = !is_max ? y[i] + x[i] : wins ? x[i] : y[i];
      }
    }
  }
  const std::int64_t pixel = (own.image * pool.height.out + own.row) * pool.width.out + own.column;
  if (is_max) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      Pack<float>::rounded({winners[i], winners[i + 1], winners[i + 2], winners[i + 3]})
          .store(pool.winners + pixel * pool.channels, own.channel + i, pool.channels);
    }
  } else {
    const float divisor = pool.divisor(own.row, own.column);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] /= divisor;
  }
  Pack<T>::rounded(y).store(row_of<T>(op.y, pixel, pool.channels), own.channel, pool.channels);
}

template <class T>
__global__ void pool_backward(const PoolBackward op) {
  constexpr int N = kPackSize<T>;
  const Pool& pool = op.pool;
  const Place own = own_place<T>(pool, pool.height.in, pool.width.in);
  if (own.column >= pool.width.in) return;
  const Interval rows = pool.height.users(own.row);
  const Interval columns = pool.width.users(own.column);
  float dx[N] = {};
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int column = columns.begin; column < columns.end; ++column) {
      const std::int64_t pixel = (own.image * pool.height.out + row) * pool.width.out + column;
      const auto dy =
          Pack<T>::load(row_of<T>(op.dy, pixel, pool.channels), own.channel, pool.channels);
      if (pool.kind == PoolKind::max) {
        const float place = pool.place(own.row, own.column, row, column);
#pragma unroll
        for (int first = 0; first < N; first += 4) {
          const auto winners = Pack<float>::load(pool.winners + pixel * pool.channels,
                                                 own.channel + first, pool.channels);
#pragma unroll
          for (int i = 0; i < 4; ++i) dx[first + i] += winners[i] == place ? dy[first + i] : 0;
        }
      } else {
        const float share = 1 / pool.divisor(row, column);
#pragma unroll
        for (int i = 0; i < N; ++i) dx[i] += dy[i] * share;
      }
    }
  }
  const std::int64_t pixel = (own.image * pool.height.in + own.row) * pool.width.in + own.column;
  Pack<T>::rounded(dx).store(row_of<T>(op.dx, pixel, pool.channels), own.channel, pool.channels);
}

template <class T>
Grid grid_of_lines(const Pool& pool, int height, int width) {
  const std::int64_t blocks = blocks_per_line<T>(pool, width);
  if (blocks * kThreads > std::numeric_limits<int>::max())
    throw InputError("pooling: a line of the image has too many elements for a GPU");
  return {pool.images * height * blocks, kThreads};
}

}  // namespace

void PoolForward::cuda(CudaStream& stream) const {
  with_cuda_type(pool.dtype, [&]<class T>(T) {
    launch_grid(stream, "pooling", pool_forward<T>,
                grid_of_lines<T>(pool, pool.height.out, pool.width.out), *this);
  });
}

void PoolBackward::cuda(CudaStream& stream) const {
  with_cuda_type(pool.dtype, [&]<class T>(T) {
    launch_grid(stream, "pooling backward", pool_backward<T>,
                grid_of_lines<T>(pool, pool.height.in, pool.width.in), *this);
  });
}

}  // namespace rondo
