#pragma once

#include "rondo/kernels/cuda/strided_rows.cuh"
#include "rondo/kernels/cuda/tensor_core.cuh"

namespace rondo {

/// Rows of 64, 128 or 256 elements in shared memory. A row's 16-byte chunk c is stored at
/// c ^ (row % 8), so that a column of chunks, which `ldmatrix` reads, covers every bank once.
template <class T, int kWidth>
class SwizzledRows {
 public:
  static constexpr int kRowBytes = kWidth * sizeof(T);

  /// The block's rows from `first`, a multiple of 8, on.
  __device__ explicit SwizzledRows(int first) : first_(first) {}
  __device__ SwizzledRows from(int row) const { return SwizzledRows(first_ + row); }

  __device__ std::byte* data() const {
    alignas(128) extern __shared__ std::byte shared_tiles[];
    return shared_tiles + first_ * kRowBytes;
  }

  /// The whole block starts to copy kRows rows from `rows[first]` on, with zeros past its end,
  /// and past `columns`, a multiple of 8.
  template <int kRows, int kThreads>
  __device__ void load_async(const StridedRows<const T>& rows, int first,
                             int columns = kWidth) const {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    static_assert((kRowsAtOnce % 8 == 0 || kRowsAtOnce == 4) && kRows % kRowsAtOnce == 0);
    const int row = threadIdx.x / kChunks;
    const int chunk = threadIdx.x % kChunks;
    const SharedAddress to = shared_address(data()) + offset(row, chunk);
    // Four rows on, the chunks are in another order.
    const SharedAddress between = shared_address(data()) + offset(row + 4, chunk) - 4 * kRowBytes;
    const T* source = rows[first + row] + chunk * kPackSize<T>;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce, source += kRowsAtOnce * rows.stride) {
      copy_async<kChunkBytes>(
          (i % 8 == 0 ? to : between) + i * kRowBytes, source,
          first + row + i < rows.length && (columns >= kWidth || chunk * kPackSize<T> < columns));
    }
  }

  /// The 16 x 16 block (i, j), as either factor of a product, as it is or transposed.
  __device__ Fragment left(int i, int j) const {
    return load_matrices(address(i, j, lane_index() % 16, lane_index() / 16));
  }
  __device__ Fragment left_transposed(int i, int j) const {
    const int lane = lane_index();
    return load_matrices_transposed(address(i, j, lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }
  __device__ Fragment right(int i, int j) const {
    return load_matrices_transposed(address(i, j, lane_index() % 16, lane_index() / 16));
  }
  __device__ Fragment right_transposed(int i, int j) const {
    const int lane = lane_index();
    return load_matrices(address(i, j, lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  /// Rounds a warp's result into `rows[first]` and on, up to its end. It passes through these rows,
  /// which only this warp may be using, so that global memory is written in whole lines.
  template <int kRows>
  __device__ void store(Accumulator<kRows, kWidth>& result, const StridedRows<T>& rows,
                        int first) const {
    __syncwarp();
    result.for_each([&](int r, int c) {
      if (c % 2 != 0) return;
      std::byte* pair = data() + offset(result.row(r), c / 2) + result.column(0) * sizeof(T);
      *reinterpret_cast<std::uint32_t*>(pair) = round_pair<T>(result(r, c), result(r, c + 1));
    });
    __syncwarp();
    const int chunk = lane_index() % kChunks;
#pragma unroll
    for (int i = 0; i < kRows; i += kWarpSize / kChunks) {
      const int row = i + lane_index() / kChunks;
      const uint4 bytes = *reinterpret_cast<const uint4*>(data() + offset(row, chunk));
      if (first + row < rows.length) reinterpret_cast<uint4*>(rows[first + row])[chunk] = bytes;
    }
  }

 private:
  static constexpr int kChunkBytes = 16;
  static constexpr int kChunks = kRowBytes / kChunkBytes;

  __device__ static unsigned offset(unsigned row, unsigned chunk) {
    return row * kRowBytes + (chunk ^ row % 8) * kChunkBytes;
  }

  // Of a lane's chunk in block (i, j). The swizzle repeats every four blocks, so that a lane needs
  // four offsets in all, and the rest is a constant in the instruction.
  __device__ SharedAddress address(int i, int j, int row, int chunk) const {
    return shared_address(data()) + offset(row, j % 4 * 2 + chunk) +
           (i * kFragmentSize * kRowBytes + j / 4 * 8 * kChunkBytes);
  }

  int first_;
};

}  // namespace rondo
