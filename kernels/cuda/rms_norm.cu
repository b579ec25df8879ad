#include "rondo/kernels/cuda/partial_sums.cuh"
#include "rondo/kernels/rms_norm.h"

// Both directions read a row twice, for a sum and then for the result; the second reading comes
// from the cache. Forward has a block for each row. In backward a block takes a share of the rows,
// and a thread keeps to one pack of columns, whose weight gradient it sums in registers. Rows wider
// than a block are cut into strips, each of which works out the row's sum for itself.

namespace rondo {
namespace {

constexpr int kForwardThreads = 512;
// Narrow rows are taken several at a time, to keep enough loads in flight.
constexpr unsigned kBackwardThreads = 512;
constexpr unsigned kMaxRowsAtOnce = 8;

template <class T>
__global__ void __launch_bounds__(kForwardThreads) rms_norm_forward(const RmsNormForward op) {
  constexpr int N = kPackSize<T>;
  const std::int64_t row = blockIdx.x;
  const std::int64_t width = op.width;
  const T* x = row_of<T>(op.x, row, width);
  float values[N];

  float squares = 0;
  for (std::int64_t column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    auto pack = Pack<T>::load(x, column, width);
    if (op.residual != nullptr) {
      const auto residual = Pack<T>::load(row_of<T>(op.residual, row, width), column, width);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = pack[i] + residual[i];
      pack = Pack<T>::rounded(values);
      pack.store(row_of<T>(op.sum, row, width), column, width);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) squares += pack[i] * pack[i];
  }
  const float inverse_rms = rsqrtf(reduce_along_x(squares, Add{}) / width + op.eps);
  if (threadIdx.x == 0) op.inverse_rms[row] = inverse_rms;

  const T* sum = op.residual != nullptr ? row_of<T>(op.sum, row, width) : x;
  for (std::int64_t column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const auto pack = Pack<T>::load(sum, column, width);
    const auto weight = Pack<T>::load(static_cast<const T*>(op.weight), column, width);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = pack[i] * inverse_rms * weight[i];
    Pack<T>::rounded(values).store(row_of<T>(op.y, row, width), column, width);
  }
}

// The sum of a * b * c over a row, by the threads along x.
template <class T>
__device__ float sum_of_products(const T* a, const T* b, const T* c, std::int64_t width) {
  constexpr int N = kPackSize<T>;
  float sum = 0;
  for (std::int64_t column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    const auto first = Pack<T>::load(a, column, width);
    const auto second = Pack<T>::load(b, column, width);
    const auto third = Pack<T>::load(c, column, width);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += first[i] * second[i] * third[i];
  }
  return reduce_along_x(sum, Add{});
}

// With n = sum * inverse_rms and g = dy * weight, dx = inverse_rms * (g - n * mean(g * n)).
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    rms_norm_backward(const RmsNormBackward op, unsigned shares) {
  constexpr int N = kPackSize<T>;
  const unsigned strips = gridDim.x / shares;
  const std::int64_t share = blockIdx.x / strips;
  const std::int64_t column = (std::int64_t{blockIdx.x % strips} * blockDim.x + threadIdx.x) * N;
  const T* weight_row = static_cast<const T*>(op.weight);
  float dweight[N] = {};

  for (std::int64_t first = share * blockDim.y; first < op.rows; first += shares * blockDim.y) {
    const std::int64_t row = first + threadIdx.y;
    // Threads past the last row must still reach the barriers, and do so with an empty row.
    const std::int64_t width = row < op.rows ? op.width : 0;
    const T* sum_row = row_of<T>(op.sum, row, width);
    const T* dy_row = row_of<T>(op.dy, row, width);
    const float inverse_rms = row < op.rows ? op.inverse_rms[row] : 0;
    const auto dsum = op.dsum != nullptr
                          ? Pack<T>::load(row_of<T>(op.dsum, row, width), column, width)
                          : Pack<T>{};
    const float mean = sum_of_products(dy_row, weight_row, sum_row, width) * inverse_rms / op.width;

    const auto sum = Pack<T>::load(sum_row, column, width);
    const auto dy = Pack<T>::load(dy_row, column, width);
    const auto weight = Pack<T>::load(weight_row, column, width);
    float dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float normed = sum[i] * inverse_rms;
      dx[i] = dsum[i] + inverse_rms * (dy[i] * weight[i] - normed * mean);
      dweight[i] += dy[i] * normed;
    }
    Pack<T>::rounded(dx).store(row_of<T>(op.dx, row, width), column, width);
  }
  if (op.dweight != nullptr) {
    write_partial_sums(dweight, op.partials + share * op.width, column, op.width);
  }
}

}  // namespace

void RmsNormForward::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    const Grid grid{rows, threads_for(ceil_div(width, kPackSize<T>), kForwardThreads)};
    launch_grid(stream, "rms_norm", rms_norm_forward<T>, grid, *this);
  });
}

void RmsNormBackward::cuda(CudaStream& stream) const {
  if (rows == 0) return;
  const auto shares = static_cast<unsigned>(partial_sums(rows));
  with_cuda_type(dtype, [&]<class T>(T) {
    const std::int64_t packs = ceil_div(width, kPackSize<T>);
    const unsigned along_row = threads_for(packs, kMaxThreads);
    const Grid grid{shares * ceil_div(packs, along_row),
                    dim3(along_row, std::clamp(kBackwardThreads / along_row, 1U, kMaxRowsAtOnce))};
    launch_grid(stream, "rms_norm backward", rms_norm_backward<T>, grid, *this, shares);
  });
  if (dweight != nullptr) add_partial_sums(stream, partials, shares, width, dweight, width);
}

}  // namespace rondo
