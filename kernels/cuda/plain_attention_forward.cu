#include <cfloat>
#include <cmath>

#include "rondo/kernels/cuda/plain_attention.cuh"

// A block owns queries and streams keys and values, with a running softmax: whenever a row's
// maximum rises, what it has summed so far is scaled down to match.

namespace rondo::plain {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads, 2) attention_forward(const Attention op) {
  const Tile tile(op, TileOf::queries, kOwnRows);
  if (tile.is_empty()) return;
  const int size = op.heads.size;
  const auto* qkv = static_cast<const T*>(op.qkv);
  const auto q = SharedRows::at(0, size);
  const auto k = SharedRows::at(kOwnRows, size);
  const auto v = SharedRows::at(kOwnRows + kStreamedRows, size);
  q.load(tile.queries(qkv, tile.head), tile.rows.begin, kOwnRows);

  Sums out = {};
  Scores sum = {};  // of this lane's keys
  Scores max;
  for (float& value : max) value = -FLT_MAX;
  if (op.sinks != nullptr) {
    for (float& value : max) value = static_cast<const T*>(op.sinks)[tile.head];
    for (float& value : sum) value = threadIdx.x == 0 ? 1 : 0;
  }

  const Range keys = tile.mask.keys_seen_by(tile.rows);
  for (int first = keys.begin; first < keys.end; first += kStreamedRows) {
    __syncthreads();  // the last keys have been used
    k.load(tile.keys(qkv, tile.head / tile.group()), first, kStreamedRows);
    v.load(tile.values(qkv, tile.head / tile.group()), first, kStreamedRows);
    __syncthreads();
    Scores p;
    dot_rows(p, q, k);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const bool seen = tile.mask.sees(tile.rows.begin + own_row(r), first + threadIdx.x);
      const float score = seen ? __fmul_rn(p[r], op.scale) : -INFINITY;
      const float new_max = fmaxf(max[r], reduce_lanes(score, Max{}));
      const float rescale = expf(max[r] - new_max);
      max[r] = new_max;
      p[r] = expf(score - new_max);
      sum[r] = sum[r] * rescale + p[r];
      for (float& value : out[r]) value *= rescale;
    }
    add_weighted_rows(out, p, v);
  }

#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const float total = reduce_lanes(sum[r], Add{});
    const float inverse = 1 / total;
    for (float& value : out[r]) value *= inverse;
    const int query = tile.rows.begin + own_row(r);
    if (threadIdx.x == 0 && query < tile.mask.length) {
      tile.statistics(op.log_sum_exp, tile.head)[query] = max[r] + logf(total);
    }
  }
  store_rows(out, tile.outputs(static_cast<T*>(op.out), tile.head), tile.rows.begin, size);
}

}  // namespace

void forward(CudaStream& stream, const Attention& op) {
  const Grid grid = grid_of_tiles(op, TileOf::queries, kOwnRows + 2 * kStreamedRows);
  with_cuda_type(op.dtype, [&]<class T>(T) {
    launch_grid(stream, "attention", attention_forward<T>, grid, op);
  });
}

}  // namespace rondo::plain
