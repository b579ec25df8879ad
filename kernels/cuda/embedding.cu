#include <bit>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/embedding.h"

// Backward needs no atomics and no sort. The table's rows are dealt into buckets by their low bits.
// A warp owns a strip of one bucket's columns, reads all the ids, and adds those rows that are its
// own as it meets them.

namespace rondo {
namespace {

constexpr int kBackwardPackSize = kPackSize<float>;
constexpr int kStripWidth = kDefaultThreads * kBackwardPackSize;
constexpr std::int64_t kMaxBuckets = 512;
constexpr std::int64_t kIdsPerBucket = 8;

template <class T>
__global__ void gather_rows(const GatherRows op) {
  const auto [row, column] = pack_position<T>(op.width);
  if (row >= op.count) return;
  const std::int32_t id = op.ids[row];
  Pack<T> pack;
  if (id >= 0 && id < op.table_rows) {
    pack = Pack<T>::load(row_of<T>(op.table, id, op.width), column, op.width);
  } else {
    for (std::uint32_t& word : pack.words) word = 0x7FFF7FFFU;  // NaN in every dtype
  }
  pack.store(row_of<T>(op.out, row, op.width), column, op.width);
}

template <class T>
__global__ void scatter_rows(const ScatterRows op) {
  const auto [row, column] = pack_position<T>(op.width);
  if (row >= op.count) return;
  const std::int32_t id = op.ids[row];
  if (id < 0 || id >= op.table_rows) return;
  Pack<T>::load(row_of<T>(op.rows, row, op.width), column, op.width)
      .store(row_of<T>(op.table, id, op.width), column, op.width);
}

template <class T>
__device__ void add_pack(const T* from, float* to, std::int64_t column, std::int64_t width) {
  const auto term = Pack<T, kBackwardPackSize>::load(from, column, width);
  const auto before = Pack<float>::load(to, column, width);
  float sums[kBackwardPackSize];
#pragma unroll
  for (int i = 0; i < kBackwardPackSize; ++i) sums[i] = before[i] + term[i];
  Pack<float>::rounded(sums).store(to, column, width);
}

template <class T>
__global__ void embedding_backward(const EmbeddingBackward op, int buckets) {
  const int bucket = blockIdx.x % buckets;
  const int lane = threadIdx.x % kWarpSize;
  const std::int64_t column =
      std::int64_t{blockIdx.x / buckets} * kStripWidth + threadIdx.x * kBackwardPackSize;
  for (std::int64_t first = 0; first < op.count; first += kWarpSize) {
    const std::int32_t id = first + lane < op.count ? op.ids[first + lane] : -1;
    const bool is_ours =
        id >= 0 && id < op.table_rows && id != op.padding_id && (id & (buckets - 1)) == bucket;
    for (unsigned ours = __ballot_sync(kAllLanes, is_ours); ours != 0; ours &= ours - 1) {
      const int next = __ffs(ours) - 1;
      add_pack(row_of<T>(op.dy, first + next, op.width),
               op.dtable + __shfl_sync(kAllLanes, id, next) * op.width, column, op.width);
    }
  }
}

}  // namespace

void GatherRows::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "gathering rows", gather_rows<T>, grid_of_packs<T>(count, width), *this);
  });
}

void ScatterRows::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "scattering rows", scatter_rows<T>, grid_of_packs<T>(count, width), *this);
  });
}

void EmbeddingBackward::cuda(CudaStream& stream) const {
  const int buckets =
      std::bit_floor<unsigned>(std::min(ceil_div(count, kIdsPerBucket), kMaxBuckets));
  const Grid grid{buckets * ceil_div(width, kStripWidth),
                  threads_for(ceil_div(width, kBackwardPackSize), kDefaultThreads)};
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "embedding backward", embedding_backward<T>, grid, *this, buckets);
  });
}

}  // namespace rondo
