#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/elementwise.h"

// A thread for each pack.

namespace rondo {
namespace {

template <class T>
__global__ void fill_elements(T* out, float value, std::int64_t count) {
  float values[kPackSize<T>];
  for (float& element : values) element = value;
  Pack<T>::rounded(values).store(out, thread_index() * kPackSize<T>, count);
}

template <class From, class To, int N = kPackSize<From, To>>
__global__ void cast_elements(const From* from, To* to, std::int64_t count) {
  const std::int64_t first = thread_index() * N;
  const auto pack = Pack<From, N>::load(from, first, count);
  float values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = pack[i];
  Pack<To, N>::rounded(values).store(to, first, count);
}

template <class A, class B, int N = kPackSize<A, B>>
__global__ void sum_elements(const A* a, const B* b, A* out, std::int64_t count) {
  const std::int64_t first = thread_index() * N;
  const auto left = Pack<A, N>::load(a, first, count);
  const auto right = Pack<B, N>::load(b, first, count);
  float sums[N];
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = left[i] + right[i];
  Pack<A, N>::rounded(sums).store(out, first, count);
}

}  // namespace

void Fill::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "fill", fill_elements<T>, grid_of_packs<T>(1, count), static_cast<T*>(out),
                value, count);
  });
}

void Cast::cuda(CudaStream& stream) const {
  with_cuda_type(from_dtype, [&]<class From>(From) {
    with_cuda_type(to_dtype, [&]<class To>(To) {
      launch_grid(stream, "cast", cast_elements<From, To>,
                  grid_of_threads(ceil_div(count, kPackSize<From, To>)),
                  static_cast<const From*>(from), static_cast<To*>(to), count);
    });
  });
}

void Sum::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class A>(A) {
    with_cuda_type(b_dtype, [&]<class B>(B) {
      launch_grid(stream, "add", sum_elements<A, B>,
                  grid_of_threads(ceil_div(count, kPackSize<A, B>)), static_cast<const A*>(a),
                  static_cast<const B*>(b), static_cast<A*>(out), count);
    });
  });
}

}  // namespace rondo
