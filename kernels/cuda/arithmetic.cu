#include <numbers>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/arithmetic.h"

// A thread for each pack. A sum has a block for each partial sum, and then one block to add those.

namespace rondo {
namespace {

// What the formulas are written in. The long ones are calls, which keeps the kernel small.
constexpr float splat(float value) { return value; }
constexpr float choose(bool condition, float yes, float no) { return condition ? yes : no; }
__device__ bool is_nan(float x) { return isnan(x); }
__device__ float larger(float a, float b) { return a < b || isnan(b) ? b : a; }
__device__ float smaller(float a, float b) { return a > b || isnan(b) ? b : a; }
__device__ float abs_of(float x) { return fabsf(x); }
__device__ float sqrt_of(float x) { return sqrtf(x); }
__device__ float rsqrt_of(float x) { return rsqrtf(x); }
__device__ float exp_of(float x) { return expf(x); }
__device__ float log_of(float x) { return logf(x); }
__device__ float log1p_of(float x) { return log1pf(x); }
__device__ float tanh_of(float x) { return tanhf(x); }
__device__ float softplus_excess(float x) { return log1pf(expf(-fabsf(x))); }
__device__ float normal_cdf(float x) { return 0.5F + 0.5F * erff(x * 0.70710678F); }
__device__ __noinline__ float power_of(float base, float exponent) { return powf(base, exponent); }

__device__ float sigmoid_of(float x) {
  const float small = expf(-fabsf(x));  // never overflows
  return __fdividef(x < 0 ? small : 1, 1 + small);
}

// sinf keeps an array in memory to reduce huge angles. In double, the angle errs by 2^-52 of
// itself.
__device__ __noinline__ float sine(float x, float half_turns) {
  const double angle = fma(double{x}, std::numbers::inv_pi, double{half_turns});
  const double whole = rint(angle);
  const float value = sinpif(static_cast<float>(angle - whole));
  return whole == 2 * rint(whole / 2) ? value : -value;
}
__device__ float sin_of(float x) { return sine(x, 0); }
__device__ float cos_of(float x) { return sine(x, 0.5F); }

// Part of one of the walk's arrays, from `column` of the row at `offset` on.
template <class T>
__device__ Pack<T> load_input(const MapElements& op, int array, std::int64_t offset,
                              std::int64_t column) {
  if (op.inputs[array] == nullptr) return {};
  const T* row = static_cast<const T*>(op.inputs[array]) + offset;
  if (op.walk.steps[array] != 0) return Pack<T>::load(row, column, op.walk.width);
  const std::uint32_t bits = *reinterpret_cast<const typename Pack<T>::Bits*>(row);
  const std::uint32_t word = sizeof(T) == 2 ? bits * 0x10001U : bits;
  return {{word, word, word, word}};
}

// The formula is a branch that all threads take alike, which spares compiling a kernel for each.
// The plain ones have a kernel of their own, since they need fewer registers.
template <class T, bool kIsPlain, int N = kPackSize<T>>
__global__ void map_elements(const MapElements op) {
  const auto [row, column] = pack_position<T>(op.walk.width);
  if (row >= op.walk.rows) return;
  const Walk::Offsets offsets = op.walk.offsets(row);
  const Pack<T> packs[] = {load_input<T>(op, 0, offsets[0], column),
                           load_input<T>(op, 1, offsets[1], column),
                           load_input<T>(op, 2, offsets[2], column)};
  const auto input = [&](int array, int i) {
    return op.inputs[array] != nullptr ? packs[array][i] : op.numbers[array];
  };
  [[maybe_unused]] const float d = op.numbers[3];
  float values[N] = {};
#define RONDO_CASE(name, expression)                                                  \
  case Formula::name:                                                                 \
    _Pragma("unroll") for (int i = 0; i < N; ++i) {                                   \
      [[maybe_unused]] const float a = input(0, i), b = input(1, i), c = input(2, i); \
      values[i] = expression;                                                         \
    }                                                                                 \
    break;
  if constexpr (kIsPlain) {
    switch (op.formula) {
      RONDO_PLAIN_FORMULAS(RONDO_CASE)
      default:;
    }
  } else {
    switch (op.formula) {
      RONDO_COSTLY_FORMULAS(RONDO_CASE)
      default:;
    }
  }
#undef RONDO_CASE
  Pack<T>::rounded(values).store(row_of<T>(op.out, row, op.walk.width), column, op.walk.width);
}

template <class T, int N = kPackSize<T>>
__global__ void drop_elements(const DropElements op) {
  const std::int64_t first = thread_index() * N;
  if (first >= op.count) return;
  const auto x = Pack<T>::load(static_cast<const T*>(op.x), first, op.count);
  float values[N];
#pragma unroll
  for (int group = 0; group < N; group += 4) {
    const auto words = op.key.words((first + group) / 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[group + i] = x[group + i] * op.factor(words[i]);
  }
  Pack<T>::rounded(values).store(static_cast<T*>(op.out), first, op.count);
}

template <class T, int N = kPackSize<T>>
__global__ void sum_to_partials(const SumElements op) {
  const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x * N;
  double sum = 0;
  for (std::int64_t first = thread_index() * N; first < op.count; first += step) {
    const auto x = Pack<T>::load(static_cast<const T*>(op.x), first, op.count);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += x[i];
  }
  sum = reduce_along_x(sum, Add{});
  if (threadIdx.x == 0) op.partials[blockIdx.x] = sum;
}

__global__ void add_partials(const SumElements op) {
  const double sum = sum_in_block(op.partials, SumElements::partial_count(op.count));
  if (threadIdx.x == 0) *op.out = static_cast<float>(sum / op.divisor);
}

template <class T, int N = kPackSize<T>>
__global__ void spread_element(const SpreadElement op) {
  const auto share = static_cast<float>(*op.value / op.divisor);
  float values[N];
  for (float& value : values) value = share;
  Pack<T>::rounded(values).store(static_cast<T*>(op.out), thread_index() * N, op.count);
}

}  // namespace

void MapElements::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    const auto kernel = is_plain(formula) ? map_elements<T, true> : map_elements<T, false>;
    launch_grid(stream, "arithmetic", kernel, grid_of_packs<T>(walk.rows, walk.width), *this);
  });
}

void DropElements::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "dropout", drop_elements<T>, grid_of_packs<T>(1, count), *this);
  });
}

void SumElements::cuda(CudaStream& stream) const {
  const std::int64_t blocks = partial_count(count);
  with_cuda_type(dtype, [&]<class T>(T) {
    const Grid grid{blocks, threads_for(ceil_div(count, kPackSize<T>), kDefaultThreads)};
    launch_grid(stream, "sum", sum_to_partials<T>, grid, *this);
  });
  launch_grid(stream, "sum", add_partials, {1, threads_for(blocks, kDefaultThreads)}, *this);
}

void SpreadElement::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "a sum's gradient", spread_element<T>, grid_of_packs<T>(1, count), *this);
  });
}

}  // namespace rondo
