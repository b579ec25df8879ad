#include "rondo/kernels/cuda/partial_sums.cuh"
#include "rondo/kernels/short_conv.h"

// A thread for each 16 bytes of the result. For the weight's gradient, one for each 16 bytes of a
// tap and each run of tokens.

namespace rondo {
namespace {

template <class T>
__device__ void add_products(const ShortConv& op, const void* a, std::int64_t a_row, const void* b,
                             std::int64_t b_row, std::int64_t column, float (&sums)[kPackSize<T>]) {
  const auto first = Pack<T>::load(row_of<T>(a, a_row, op.width), column, op.width);
  const auto second = Pack<T>::load(row_of<T>(b, b_row, op.width), column, op.width);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) sums[i] += first[i] * second[i];
}

template <class T>
__global__ void short_conv_rows(const ShortConv op) {
  const auto [row, column] = pack_position<T>(op.width);
  if (row >= op.tokens) return;
  float sums[kPackSize<T>] = {};
  for (std::int64_t lag = 0; lag < op.taps && op.source(row, lag) >= 0; ++lag)
    add_products<T>(op, op.x, op.source(row, lag), op.weight, op.taps - 1 - lag, column, sums);
  Pack<T>::rounded(sums).store(row_of<T>(op.y, row, op.width), column, op.width);
}

template <class T>
__global__ void short_conv_partials(const ShortConvGradient kernel, std::int64_t parts) {
  const ShortConv& op = kernel.op;
  const auto [index, column] = pack_position<T>(op.width);
  const std::int64_t part = index / op.taps;
  if (part >= parts) return;
  const std::int64_t lag = op.taps - 1 - index % op.taps;
  const std::int64_t end = op.tokens * (part + 1) / parts;
  float sums[kPackSize<T>] = {};
  for (std::int64_t row = op.tokens * part / parts; row < end; ++row) {
    if (op.source(row, lag) >= 0) add_products<T>(op, op.x, row - lag, op.y, row, column, sums);
  }
#pragma unroll
  for (int i = 0; i < kPackSize<T>; i += kPackSize<float>) {
    Pack<float>::rounded({sums[i], sums[i + 1], sums[i + 2], sums[i + 3]})
        .store(kernel.partials + index * op.width, column + i, op.width);
  }
}

}  // namespace

void ShortConv::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "a short convolution", short_conv_rows<T>, grid_of_packs<T>(tokens, width),
                *this);
  });
}

void ShortConvGradient::cuda(CudaStream& stream) const {
  const std::int64_t parts = partial_sums(op.tokens);
  with_cuda_type(op.dtype, [&]<class T>(T) {
    launch_grid(stream, "a short convolution backward", short_conv_partials<T>,
                grid_of_packs<T>(parts * op.taps, op.width), *this, parts);
  });
  add_partial_sums(stream, partials, parts, op.taps * op.width, dweight, op.taps * op.width);
}

}  // namespace rondo
