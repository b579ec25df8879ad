#include "rondo/kernels/cuda/flash_attention.cuh"

// With P = exp(scale * Q K' - log_sum_exp) and dS = P * (dO V' - delta):
//
//     dQ = scale * dS K        dK = scale * dS' Q        dV = P' dO
//
// One kernel owns 128 queries, and streams K and V. The other owns 128 keys, and streams Q and dO
// of every head in their group; it works on transposed scores, which are then left factors as they
// stand. Both recompute P and dS. That takes seven products for five, but each gradient is summed
// in one warp's registers, in one order, and written once.
//
// Eight warps take 16 rows each. The streamed pair has two buffers, and the next step's rows arrive
// during this one's products. With heads of 256 there are four warps, whose registers hold only one
// gradient, so dK and dV have a launch each.

namespace rondo::flash {
namespace {

constexpr int kWarpRows = kFragmentSize;
template <int kHeadSize>
constexpr int kBlockThreads = (kOwnRows<kHeadSize> / kWarpRows) * kWarpSize;

enum Wanted { kDk = 1, kDv = 2 };

// A warp's own rows as a left factor: in registers, unless they are too wide.
template <class T, int kHeadSize>
__device__ auto keep(const SwizzledRows<T, kHeadSize>& rows) {
  if constexpr (kHeadSize > 128) {
    return rows;
  } else {
    return RegisterRows(rows);
  }
}

// Shared memory: the two matrices that the block owns, then two buffers for the two that it
// streams.
template <class T, int kHeadSize>
struct Layout {
  using Rows = SwizzledRows<T, kHeadSize>;
  static constexpr int kStep = kStepRows<kHeadSize>;
  static constexpr int kOwn = kOwnRows<kHeadSize>;
  static constexpr int kThreads = kBlockThreads<kHeadSize>;
  static constexpr int kRows = 2 * kOwn + 4 * kStep;

  // Of a step's queries, when those are streamed.
  struct alignas(16) Statistics {
    float log_sum_exp[kStep];
    float delta[kStep];
  };

  static constexpr int kBytes = kRows * Rows::kRowBytes + 2 * sizeof(Statistics);
  static_assert(kBytes <= kMaxSharedBytes);

  __device__ static Rows own(int matrix) { return Rows(matrix * kOwn); }
  __device__ static Rows streamed(int matrix, int buffer) {
    return Rows(2 * kOwn + (2 * buffer + matrix) * kStep);
  }
  __device__ static Statistics& statistics(int buffer) {
    return reinterpret_cast<Statistics*>(Rows(kRows).data())[buffer];
  }

  // Start to copy a pair of matrices.
  __device__ static void load_own(StridedRows<const T> a, StridedRows<const T> b, int first) {
    own(0).template load_async<kOwn, kThreads>(a, first);
    own(1).template load_async<kOwn, kThreads>(b, first);
  }
  __device__ static void load_step(StridedRows<const T> a, StridedRows<const T> b, int first,
                                   int buffer) {
    streamed(0, buffer).template load_async<kStep, kThreads>(a, first);
    streamed(1, buffer).template load_async<kStep, kThreads>(b, first);
  }
};

__device__ float probability(float dot, float scale, float log_sum_exp) {
  return fast_exp2(fmaf(dot, scale * kLog2E, -log_sum_exp * kLog2E));
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kBlockThreads<kHeadSize>)
    attention_dq(const AttentionBackward kernel) {
  using Shared = Layout<T, kHeadSize>;
  using Scores = Accumulator<kWarpRows, Shared::kStep>;
  const Attention& op = kernel.op;
  const Tile tile(op, TileOf::queries, Shared::kOwn);
  if (tile.is_empty()) return;
  const auto* qkv = static_cast<const T*>(op.qkv);
  const auto all_k = tile.keys(qkv, tile.head / tile.group());
  const auto all_v = tile.values(qkv, tile.head / tile.group());
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const Range queries = Range::of(tile.rows.begin + warp_row, kWarpRows);
  const Range all_keys = tile.mask.keys_seen_by(tile.rows);

  Shared::load_own(tile.queries(qkv, tile.head),
                   tile.outputs(static_cast<const T*>(kernel.dout), tile.head), tile.rows.begin);
  Shared::load_step(all_k, all_v, all_keys.begin, 0);
  float log_sum_exp[Scores::kLaneRows] = {};
  float delta[Scores::kLaneRows] = {};
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const int query = queries.begin + Scores::row(r);
    if (query >= tile.mask.length) continue;
    log_sum_exp[r] = tile.statistics(op.log_sum_exp, tile.head)[query];
    delta[r] = tile.statistics(kernel.delta, tile.head)[query];
  }
  await_copies();
  const auto q = keep(Shared::own(0).from(warp_row));
  const auto dout = keep(Shared::own(1).from(warp_row));

  Accumulator<kWarpRows, kHeadSize> dq;
  for (int first = all_keys.begin, buffer = 0; first < all_keys.end;
       first += Shared::kStep, buffer ^= 1) {
    const Range keys = Range::of(first, Shared::kStep);
    await_copies();  // this buffer is full, and the other is free
    if (keys.end < all_keys.end) Shared::load_step(all_k, all_v, keys.end, buffer ^ 1);
    if (!tile.mask.sees_any(queries, keys)) continue;

    const auto k = Shared::streamed(0, buffer);
    const auto v = Shared::streamed(1, buffer);
    Scores scores;
    Scores ds;
    dot_rows(scores, q, k);
    apply_mask<TileOf::queries>(scores, tile.mask, queries, keys);
    dot_rows(ds, dout, v);
    ds.for_each([&](int r, int c) {
      ds(r, c) = probability(scores(r, c), op.scale, log_sum_exp[r]) * (ds(r, c) - delta[r]);
    });
    add_weighted_rows(dq, ds, k);
  }
  dq.for_each([&](int r, int c) { dq(r, c) *= op.scale; });
  Shared::own(0).from(warp_row).store(dq, tile.queries(static_cast<T*>(kernel.dqkv), tile.head),
                                      queries.begin);
}

// Starts to copy all that a step needs of the queries from `first` on.
template <class T, int kHeadSize>
__device__ void load_queries(const AttentionBackward& kernel, const Tile& tile, int head, int first,
                             int buffer) {
  using Shared = Layout<T, kHeadSize>;
  Shared::load_step(tile.queries(static_cast<const T*>(kernel.op.qkv), head),
                    tile.outputs(static_cast<const T*>(kernel.dout), head), first, buffer);
  if (threadIdx.x >= Shared::kStep) return;
  auto& statistics = Shared::statistics(buffer);
  const int query = first + threadIdx.x;
  const auto copy = [&](float* to, float* from) {
    copy_async<sizeof(float)>(shared_address(to + threadIdx.x), tile.statistics(from, head) + query,
                              query < tile.mask.length);
  };
  copy(statistics.log_sum_exp, kernel.op.log_sum_exp);
  copy(statistics.delta, kernel.delta);
}

template <class T, int kHeadSize, int kWanted>
__global__ void __launch_bounds__(kBlockThreads<kHeadSize>)
    attention_dkv(const AttentionBackward kernel) {
  using Shared = Layout<T, kHeadSize>;
  using Scores = Accumulator<kWarpRows, Shared::kStep>;
  const Attention& op = kernel.op;
  const Tile tile(op, TileOf::keys, Shared::kOwn);
  if (tile.is_empty()) return;
  const auto* qkv = static_cast<const T*>(op.qkv);
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const Range keys = Range::of(tile.rows.begin + warp_row, kWarpRows);
  const Range all_queries = tile.mask.queries_seeing(tile.rows);
  const Range heads = Range::of(tile.head * tile.group(), tile.group());

  Shared::load_own(tile.keys(qkv, tile.head), tile.values(qkv, tile.head), tile.rows.begin);
  load_queries<T, kHeadSize>(kernel, tile, heads.begin, all_queries.begin, 0);
  await_copies();
  const auto k = keep(Shared::own(0).from(warp_row));
  const auto v = Shared::own(1).from(warp_row);  // beside two gradients, registers cannot hold it

  Accumulator<kWarpRows, kHeadSize> dk;
  Accumulator<kWarpRows, kHeadSize> dv;
  for (int head = heads.begin, first = all_queries.begin, buffer = 0; head < heads.end;
       buffer ^= 1) {
    const Range queries = Range::of(first, Shared::kStep);
    first = queries.end;
    if (first >= all_queries.end) {
      first = all_queries.begin;
      ++head;
    }
    await_copies();  // this buffer is full, and the other is free
    if (head < heads.end) load_queries<T, kHeadSize>(kernel, tile, head, first, buffer ^ 1);
    if (!tile.mask.sees_any(queries, keys)) continue;

    const auto q = Shared::streamed(0, buffer);
    const auto dout = Shared::streamed(1, buffer);
    const auto& statistics = Shared::statistics(buffer);
    Scores p;
    Scores ds;
    dot_rows(p, k, q);
    apply_mask<TileOf::keys>(p, tile.mask, queries, keys);
    if constexpr (kWanted & kDk) dot_rows(ds, v, dout);
    p.for_each([&](int r, int c) {
      p(r, c) = probability(p(r, c), op.scale, statistics.log_sum_exp[p.column(c)]);
      ds(r, c) = p(r, c) * (ds(r, c) - statistics.delta[p.column(c)]);
    });
    if constexpr (kWanted & kDv) add_weighted_rows(dv, p, dout);
    if constexpr (kWanted & kDk) add_weighted_rows(dk, ds, q);
  }
  auto* dqkv = static_cast<T*>(kernel.dqkv);
  dk.for_each([&](int r, int c) { dk(r, c) *= op.scale; });
  if constexpr (kWanted & kDk)
    Shared::own(0).from(warp_row).store(dk, tile.keys(dqkv, tile.head), keys.begin);
  if constexpr (kWanted & kDv) v.store(dv, tile.values(dqkv, tile.head), keys.begin);
}

}  // namespace

void backward(CudaStream& stream, const AttentionBackward& kernel) {
  with_flash_types(kernel.op, [&]<class T, int kHeadSize>() {
    const auto grid = [&](TileOf kind) {
      return Grid{Tile::blocks(kernel.op, kind, kOwnRows<kHeadSize>), kBlockThreads<kHeadSize>,
                  Layout<T, kHeadSize>::kBytes};
    };
    const auto launch_dkv = [&](void (*function)(AttentionBackward)) {
      launch_grid(stream, "attention backward", function, grid(TileOf::keys), kernel);
    };
    if constexpr (kHeadSize > 128) {
      launch_dkv(attention_dkv<T, kHeadSize, kDk>);
      launch_dkv(attention_dkv<T, kHeadSize, kDv>);
    } else {
      launch_dkv(attention_dkv<T, kHeadSize, kDk | kDv>);
    }
    launch_grid(stream, "attention backward", attention_dq<T, kHeadSize>, grid(TileOf::queries),
                kernel);
  });
}

}  // namespace rondo::flash
