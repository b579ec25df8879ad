#include <bit>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/cuda/attention.cuh"

namespace rondo {
namespace {

bool is_aligned(const void* matrix) { return reinterpret_cast<std::uintptr_t>(matrix) % 16 == 0; }

// Whole tensors are aligned, and at these head sizes so is any range of their rows.
bool suits_flash(const Attention& op) {
  return op.dtype != DType::fp32 &&
         (op.heads.size == 64 || op.heads.size == 128 || op.heads.size == 256) &&
         is_aligned(op.qkv) && is_aligned(op.out);
}

// Each row's sum of dout * out, which is that of dP * P. The lanes along x share a token's head.
template <class T>
__global__ void attention_delta(const AttentionBackward kernel) {
  constexpr int N = kPackSize<T>;
  const Attention& op = kernel.op;
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int size = row < op.tokens * op.heads.query ? op.heads.size : 0;
  float sum = 0;
  for (int column = threadIdx.x * N; column < size; column += blockDim.x * N) {
    const auto out = Pack<T>::load(row_of<T>(op.out, row, size), column, size);
    const auto dout = Pack<T>::load(row_of<T>(kernel.dout, row, size), column, size);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += out[i] * dout[i];
  }
  sum = reduce_lanes(sum, Add{}, blockDim.x);
  if (size > 0 && threadIdx.x == 0) {
    kernel.delta[row % op.heads.query * op.tokens + row / op.heads.query] = sum;
  }
}

// A block for each head.
template <class T>
__global__ void sinks_backward(const SinksBackward kernel) {
  const Attention& op = kernel.done.op;
  const float sink = static_cast<const T*>(op.sinks)[blockIdx.x];
  const std::int64_t first = blockIdx.x * op.tokens;
  float sum = 0;
  for (std::int64_t i = first + threadIdx.x; i < first + op.tokens; i += blockDim.x)
    sum += expf(sink - op.log_sum_exp[i]) * kernel.done.delta[i];
  sum = reduce_along_x(sum, Add{});
  if (threadIdx.x == 0) kernel.dsinks[blockIdx.x] -= sum;
}

}  // namespace

void AttentionForward::cuda(CudaStream& stream) const {
  suits_flash(op) ? flash::forward(stream, op) : plain::forward(stream, op);
}

void AttentionBackward::cuda(CudaStream& stream) const {
  with_cuda_type(op.dtype, [&]<class T>(T) {
    const unsigned lanes = std::min<unsigned>(
        std::bit_ceil<unsigned>(ceil_div(op.heads.size, kPackSize<T>)), kWarpSize);
    const unsigned rows = kDefaultThreads / lanes;
    launch_grid(stream, "attention backward", attention_delta<T>,
                {ceil_div(op.tokens * op.heads.query, rows), dim3(lanes, rows)}, *this);
  });
  const bool use_flash = suits_flash(op) && is_aligned(dout) && is_aligned(dqkv);
  use_flash ? flash::backward(stream, *this) : plain::backward(stream, *this);
}

void SinksBackward::cuda(CudaStream& stream) const {
  with_cuda_type(done.op.dtype, [&]<class T>(T) {
    launch_grid(stream, "attention backward", sinks_backward<T>,
                {done.op.heads.query, threads_for(done.op.tokens, kMaxThreads)}, *this);
  });
}

}  // namespace rondo
