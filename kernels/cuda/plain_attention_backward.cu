#include "rondo/kernels/cuda/plain_attention.cuh"

// With P = exp(scale * Q K' - log_sum_exp) and dS = scale * P * (dO V' - delta):
//
//     dQ = dS K        dK = dS' Q        dV = P' dO
//
// One kernel owns queries and another keys, and both recompute P. So no two blocks add to one row.

namespace rondo::plain {
namespace {

constexpr int kSharedRows = 2 * kOwnRows + 2 * kStreamedRows;

struct Statistics {
  float log_sum_exp = 0;
  float delta = 0;
};

__device__ Statistics statistics_of(const AttentionBackward& kernel, const Tile& tile, int head,
                                    int query) {
  if (query >= tile.mask.length) return {};
  return {tile.statistics(kernel.op.log_sum_exp, head)[query],
          tile.statistics(kernel.delta, head)[query]};
}

// Turns a dot product into P, and dP into dS.
__device__ void differentiate(float& p, float& ds, bool seen, Statistics row, float scale) {
  p = seen ? expf(__fmul_rn(p, scale) - row.log_sum_exp) : 0;
  ds = p * (ds - row.delta) * scale;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) attention_dq(const AttentionBackward kernel) {
  const Attention& op = kernel.op;
  const Tile tile(op, TileOf::queries, kOwnRows);
  if (tile.is_empty()) return;
  const int size = op.heads.size;
  const auto* qkv = static_cast<const T*>(op.qkv);
  const auto q = SharedRows::at(0, size);
  const auto dout = SharedRows::at(kOwnRows, size);
  const auto k = SharedRows::at(2 * kOwnRows, size);
  const auto v = SharedRows::at(2 * kOwnRows + kStreamedRows, size);
  q.load(tile.queries(qkv, tile.head), tile.rows.begin, kOwnRows);
  dout.load(tile.outputs(static_cast<const T*>(kernel.dout), tile.head), tile.rows.begin, kOwnRows);
  Statistics statistics[kWarpRows];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    statistics[r] = statistics_of(kernel, tile, tile.head, tile.rows.begin + own_row(r));
  }

  Sums dq = {};
  const Range keys = tile.mask.keys_seen_by(tile.rows);
  for (int first = keys.begin; first < keys.end; first += kStreamedRows) {
    __syncthreads();  // the last keys have been used
    k.load(tile.keys(qkv, tile.head / tile.group()), first, kStreamedRows);
    v.load(tile.values(qkv, tile.head / tile.group()), first, kStreamedRows);
    __syncthreads();
    Scores p;
    Scores ds;
    dot_rows(p, q, k);
    dot_rows(ds, dout, v);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const bool seen = tile.mask.sees(tile.rows.begin + own_row(r), first + threadIdx.x);
      differentiate(p[r], ds[r], seen, statistics[r], op.scale);
    }
    add_weighted_rows(dq, ds, k);
  }
  store_rows(dq, tile.queries(static_cast<T*>(kernel.dqkv), tile.head), tile.rows.begin, size);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) attention_dkv(const AttentionBackward kernel) {
  const Attention& op = kernel.op;
  const Tile tile(op, TileOf::keys, kOwnRows);
  if (tile.is_empty()) return;
  const int size = op.heads.size;
  const auto* qkv = static_cast<const T*>(op.qkv);
  const auto k = SharedRows::at(0, size);
  const auto v = SharedRows::at(kOwnRows, size);
  const auto q = SharedRows::at(2 * kOwnRows, size);
  const auto dout = SharedRows::at(2 * kOwnRows + kStreamedRows, size);
  k.load(tile.keys(qkv, tile.head), tile.rows.begin, kOwnRows);
  v.load(tile.values(qkv, tile.head), tile.rows.begin, kOwnRows);

  Sums dk = {};
  Sums dv = {};
  const Range queries = tile.mask.queries_seeing(tile.rows);
  for (int head = tile.head * tile.group(); head < (tile.head + 1) * tile.group(); ++head) {
    for (int first = queries.begin; first < queries.end; first += kStreamedRows) {
      __syncthreads();  // the last queries have been used
      q.load(tile.queries(qkv, head), first, kStreamedRows);
      dout.load(tile.outputs(static_cast<const T*>(kernel.dout), head), first, kStreamedRows);
      __syncthreads();
      const int query = first + threadIdx.x;
      const Statistics statistics = statistics_of(kernel, tile, head, query);
      Scores p;
      Scores ds;
      dot_rows(p, k, q);
      dot_rows(ds, v, dout);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        const bool seen = tile.mask.sees(query, tile.rows.begin + own_row(r));
        differentiate(p[r], ds[r], seen, statistics, op.scale);
      }
      add_weighted_rows(dv, p, dout);
      add_weighted_rows(dk, ds, q);
    }
  }
  auto* dqkv = static_cast<T*>(kernel.dqkv);
  store_rows(dk, tile.keys(dqkv, tile.head), tile.rows.begin, size);
  store_rows(dv, tile.values(dqkv, tile.head), tile.rows.begin, size);
}

}  // namespace

void backward(CudaStream& stream, const AttentionBackward& kernel) {
  with_cuda_type(kernel.op.dtype, [&]<class T>(T) {
    launch_grid(stream, "attention backward", attention_dkv<T>,
                grid_of_tiles(kernel.op, TileOf::keys, kSharedRows), kernel);
    launch_grid(stream, "attention backward", attention_dq<T>,
                grid_of_tiles(kernel.op, TileOf::queries, kSharedRows), kernel);
  });
}

}  // namespace rondo::plain
