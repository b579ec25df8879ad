#include "rondo/core/cuda/launch.cuh"
#include "rondo/kernels/select.h"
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
constexpr int kTileWarps = 8;

template <class T>
__global__ void transpose_tiles(const TransposeMatrices op) {
  // The padding spreads a column over the banks.
  __shared__ T tile[kTile][kTile + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
  const auto across = static_cast<unsigned>(ceil_div(op.columns, kTile));
  const auto tiles = static_cast<unsigned>(ceil_div(op.rows, kTile)) * across;
  const Walk::Offsets offsets = op.batch.offsets(blockIdx.x / tiles);
  const std::int64_t top = std::int64_t{blockIdx.x % tiles / across} * kTile;
  const std::int64_t left = std::int64_t{blockIdx.x % across} * kTile;
  const T* from = static_cast<const T*>(op.from) + offsets[0] + top * op.from_stride + left;
  T* to = static_cast<T*>(op.to) + offsets[1] + left * op.to_stride + top;
  const auto for_each_own = [](const auto& body) {
#pragma unroll
    for (int i = 0; i < kTile; i += kTileWarps) {
#pragma unroll
      for (int j = 0; j < kTile; j += kWarpSize) body(i + threadIdx.y, j + threadIdx.x);
    }
  };
  for_each_own([&](int row, int column) {
    const bool is_inside = top + row < op.rows && left + column < op.columns;
    tile[row][column] = is_inside ? from[row * op.from_stride + column] : T{};
  });
  __syncthreads();
  for_each_own([&](int column, int row) {
    if (top + row < op.rows && left + column < op.columns)
      to[column * op.to_stride + row] = tile[row][column];
  });
}

template <class T>
__global__ void gather_elements(const GatherElements op) {
  const std::int64_t row = thread_index() / op.picks.inner;
  const std::int64_t i = row / op.picks.count;
  if (i >= op.picks.outer) return;
  const std::int64_t place =
      op.picks.place(i, row - i * op.picks.count, thread_index() - row * op.picks.inner);
  static_cast<T*>(op.y)[thread_index()] = place < 0 ? ~T{} : static_cast<const T*>(op.x)[place];
}

__global__ void gather_backward(const GatherBackward op) {
  if (thread_index() < op.picks.outer * op.picks.inner) op.add_line(thread_index());
}

}  // namespace

void CopyRows::cuda(CudaStream& stream) const {
  copy_in_widest<uint4, std::uint32_t, std::uint16_t, std::uint8_t>(stream, *this);
}

void TransposeMatrices::cuda(CudaStream& stream) const {
  const Grid grid{batch.rows * ceil_div(rows, kTile) * ceil_div(columns, kTile),
                  {kWarpSize, kTileWarps}};
  with_word_type(
      dtype, [&]<class T>(T) { launch_grid(stream, "permute", transpose_tiles<T>, grid, *this); });
}

void GatherElements::cuda(CudaStream& stream) const {
  const Grid grid = grid_of_threads(picks.outer * picks.count * picks.inner);
  with_word_type(
      dtype, [&]<class T>(T) { launch_grid(stream, "gather", gather_elements<T>, grid, *this); });
}

void GatherBackward::cuda(CudaStream& stream) const {
  launch_grid(stream, "gather's gradient", gather_backward,
              grid_of_threads(picks.outer * picks.inner), *this);
}

}  // namespace rondo
