#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/gradient_norm.h"

// A block for each partial sum, and then one block to add those.

namespace rondo {
namespace {

template <class T>
__global__ void round_and_square(const FinishGradient op) {
  constexpr int N = kPackSize<float>;
  const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x * N;
  double squares = 0;
  for (std::int64_t first = thread_index() * N; first < op.count; first += step) {
    const auto sum = Pack<float>::load(op.sum, first, op.count);
    const auto gradient = Pack<T, N>::rounded({sum[0], sum[1], sum[2], sum[3]});
    if (op.gradient != op.sum) gradient.store(static_cast<T*>(op.gradient), first, op.count);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += double{gradient[i]} * gradient[i];
  }
  squares = reduce_along_x(squares, Add{});
  if (threadIdx.x == 0) op.partials[blockIdx.x] = squares;
}

__global__ void add_squares(const double* partials, std::int64_t count, double* total) {
  const double sum = sum_in_block(partials, count);
  if (threadIdx.x == 0) *total = sum;
}

}  // namespace

void FinishGradient::cuda(CudaStream& stream) const {
  const std::int64_t blocks = partial_count(count);
  with_cuda_type(dtype, [&]<class T>(T) {
    const Grid grid{blocks, threads_for(ceil_div(count, kPackSize<float>), kDefaultThreads)};
    launch_grid(stream, "rounding a gradient", round_and_square<T>, grid, *this);
  });
  launch_grid(stream, "a gradient's norm", add_squares, {1, threads_for(blocks, kDefaultThreads)},
              partials, blocks, sum_of_squares);
}

}  // namespace rondo
