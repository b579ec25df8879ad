#include "rondo/kernels/cuda/group.cuh"
#include "rondo/kernels/select.h"

// A thread for each group.

namespace rondo {
namespace {

template <int N>
__device__ PackPosition group_position(const Walk& walk) {
  const std::int64_t groups = ceil_div(walk.width, N);
  const std::int64_t row = thread_index() / groups;
  return {row, (thread_index() - row * groups) * N};
}

Grid grid_of_groups(const Walk& walk, int size) {
  return grid_of_threads(walk.rows * ceil_div(walk.width, size));
}

template <class T, int N = kGroupSize<T>>
__global__ void select_elements(const SelectElements op) {
  const Walk& walk = op.walk;
  const auto [row, column] = group_position<N>(walk);
  if (row >= walk.rows) return;
  const Walk::Offsets offsets = walk.offsets(row);
  const auto a = Group<T, N>::load(op.a, offsets[0], walk.steps[0], column, walk.width);
  if (op.mask == nullptr) return a.store(op.out, row * walk.width, column, walk.width);
  const auto b = Group<T, N>::load(op.b, offsets[1], walk.steps[1], column, walk.width);
  const auto mask =
      Group<std::uint8_t, N>::load({op.mask}, offsets[2], walk.steps[2], column, walk.width);
  Group<T, N> out{};
#pragma unroll
  for (int i = 0; i < N; ++i) out.set_bits(i, mask.bits(i) != 0 ? a.bits(i) : b.bits(i));
  out.store(op.out, row * walk.width, column, walk.width);
}

template <class T, int N = kGroupSize<T>>
__global__ void compare_elements(const CompareElements op) {
  const Walk& walk = op.walk;
  const auto [row, column] = group_position<N>(walk);
  if (row >= walk.rows) return;
  const Walk::Offsets offsets = walk.offsets(row);
  const auto a = Group<T, N>::load(op.a, offsets[0], walk.steps[0], column, walk.width);
  const auto b = Group<T, N>::load(op.b, offsets[1], walk.steps[1], column, walk.width);
  Group<std::uint8_t, N> out{};
#pragma unroll
  for (int i = 0; i < N; ++i) out.set_bits(i, op.relation.holds(a.number(i), b.number(i)));
  out.store(op.out, row * walk.width, column, walk.width);
}

template <class From, class To, int N = kGroupSize<From, To>>
__global__ void convert_elements(const ConvertElements op) {
  const std::int64_t first = thread_index() * N;
  if (first >= op.count) return;
  const auto from = Group<From, N>::load({op.from}, 0, 1, first, op.count);
  Group<To, N> to{};
#pragma unroll
  for (int i = 0; i < N; ++i) to.set_number(i, from.number(i));
  to.store(op.to, 0, first, op.count);
}

template <class Body>
void with_any_type(DType dtype, const Body& body) {
  is_compute_dtype(dtype) ? with_cuda_type(dtype, body) : with_integer_type(dtype, body);
}

}  // namespace

void SelectElements::cuda(CudaStream& stream) const {
  with_word_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "where", select_elements<T>, grid_of_groups(walk, kGroupSize<T>), *this);
  });
}

void CompareElements::cuda(CudaStream& stream) const {
  with_any_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "a comparison", compare_elements<T>, grid_of_groups(walk, kGroupSize<T>),
                *this);
  });
}

void ConvertElements::cuda(CudaStream& stream) const {
  with_any_type(from_dtype, [&]<class From>(From) {
    with_any_type(to_dtype, [&]<class To>(To) {
      if constexpr (!std::is_same_v<From, To> &&
                    (std::is_integral_v<From> || std::is_integral_v<To>)) {
        launch_grid(stream, "to_dtype", convert_elements<From, To>,
                    grid_of_threads(ceil_div(count, kGroupSize<From, To>)), *this);
      }
    });
  });
}

}  // namespace rondo
