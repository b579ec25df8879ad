#include <cstring>

#include "rondo/kernels/cuda/group.cuh"
#include "rondo/kernels/slice.h"

// Copying rows takes a thread for each word, of the widest kind that keeps every row aligned. A
// transposition goes through shared memory, so that warps both read and write along rows.

namespace rondo {
namespace {

template <class Word>
__global__ void copy_words(const CopyRows op) {
  const std::int64_t byte = thread_index() * sizeof(Word);
  const std::int64_t row = byte / op.width;
  const std::int64_t column = byte - row * op.width;
  if (row >= op.rows) return;
  *reinterpret_cast<Word*>(op.to + row * op.to_stride + column) =
      *reinterpret_cast<const Word*>(op.from + row * op.from_stride + column);
}

template <class Word, class... Narrower>
void copy_in_widest(CudaStream& stream, const CopyRows& op) {
  if constexpr (sizeof...(Narrower) > 0) {
    const auto bits = reinterpret_cast<std::uintptr_t>(op.from) | op.from_stride | op.width |
                      reinterpret_cast<std::uintptr_t>(op.to) | op.to_stride;
    if (bits % sizeof(Word) != 0) return copy_in_widest<Narrower...>(stream, op);
  }
  launch_grid(stream, "copying rows", copy_words<Word>,
              grid_of_threads(op.rows * op.width / sizeof(Word)), op);
}

constexpr int kTile = 64;

template <class T, int N = kGroupSize<T>>
__global__ void transpose_tiles(const TransposeMatrices op) {
  // The padding spreads a column over the banks.
  __shared__ T tile[kTile][kTile + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
  const auto across = static_cast<unsigned>(ceil_div(op.columns, kTile));
  const auto tiles = static_cast<unsigned>(ceil_div(op.rows, kTile)) * across;
  const Walk::Offsets offsets = op.batch.offsets(blockIdx.x / tiles);
  const std::int64_t top = std::int64_t{blockIdx.x % tiles / across} * kTile;
  const std::int64_t left = std::int64_t{blockIdx.x % across} * kTile;
  // A thread moves the same part of a few lines: rows on the way in, and columns on the way out.
  constexpr int kLinesAtOnce = kDefaultThreads * N / kTile;
  constexpr int kTurns = kTile / kLinesAtOnce;
  const int first = threadIdx.x % (kTile / N) * N;
  const int line = threadIdx.x / (kTile / N);
  Group<T, N> groups[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const std::int64_t row = top + line + turn * kLinesAtOnce;
    groups[turn] = Group<T, N>::load({op.from}, offsets[0] + row * op.from_stride, 1, left + first,
                                     row < op.rows ? op.columns : 0);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int i = 0; i < N; ++i) tile[line + turn * kLinesAtOnce][first + i] = groups[turn].bits(i);
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    Group<T, N> group{};
#pragma unroll
    for (int i = 0; i < N; ++i) group.set_bits(i, tile[first + i][line + turn * kLinesAtOnce]);
    const std::int64_t column = left + line + turn * kLinesAtOnce;
    if (column < op.columns)
      group.store(op.to, offsets[1] + column * op.to_stride, top + first, op.rows);
  }
}

__global__ void count_elements(const CountElements op) {
  const std::int64_t first = thread_index() * 4;
  Group<std::int32_t, 4> group{};
#pragma unroll
  for (int i = 0; i < 4; ++i) group.set_number(i, op.first + (first + i) * op.step);
  group.store(op.out, 0, first, op.count);
}

template <class T>
__global__ void gather_elements(const GatherElements op) {
  const std::int64_t row = thread_index() / op.picks.inner;
  const std::int64_t i = row / op.picks.count;
  if (i >= op.picks.outer) return;
  const std::int64_t place =
      op.picks.place(i, row - i * op.picks.count, thread_index() - row * op.picks.inner);
  T word;
  std::memset(&word, 0xFF, sizeof(T));
  if (place >= 0) word = static_cast<const T*>(op.x)[place];
  static_cast<T*>(op.y)[thread_index()] = word;
}

__global__ void gather_backward(const GatherBackward op) {
  const std::int64_t i = thread_index() / op.picks.inner;
  const std::int64_t k = thread_index() - i * op.picks.inner;
  if (i < op.picks.outer) op.add_lines(i, k, k + 1);
}

}  // namespace

void CopyRows::cuda(CudaStream& stream) const {
  copy_in_widest<uint4, std::uint32_t, std::uint16_t, std::uint8_t>(stream, *this);
}

void TransposeMatrices::cuda(CudaStream& stream) const {
  const Grid grid{batch.rows * ceil_div(rows, kTile) * ceil_div(columns, kTile), kDefaultThreads};
  with_word_type(
      dtype, [&]<class T>(T) { launch_grid(stream, "permute", transpose_tiles<T>, grid, *this); });
}

void CountElements::cuda(CudaStream& stream) const {
  launch_grid(stream, "arange", count_elements, grid_of_threads(ceil_div(count, 4)), *this);
}

void GatherElements::cuda(CudaStream& stream) const {
  GatherElements op = *this;
  const auto launch_with = [&]<class T>(T) {
    const Grid grid = grid_of_threads(picks.outer * picks.count * op.picks.inner);
    launch_grid(stream, "gather", gather_elements<T>, grid, op);
  };
  // A list picks whole rows, which move 16 bytes at a time if they are aligned.
  const std::size_t row_bytes = picks.inner * size_of(dtype);
  const auto bits =
      reinterpret_cast<std::uintptr_t>(x) | reinterpret_cast<std::uintptr_t>(y) | row_bytes;
  if (!picks.is_list || bits % sizeof(uint4) != 0) return with_word_type(dtype, launch_with);
  op.picks.inner = row_bytes / sizeof(uint4);
  launch_with(uint4{});
}

void GatherBackward::cuda(CudaStream& stream) const {
  launch_grid(stream, "gather's gradient", gather_backward,
              grid_of_threads(picks.outer * picks.inner), *this);
}

}  // namespace rondo
