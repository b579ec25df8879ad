#include <cfloat>

#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/cuda/flash_attention.cuh"

// A block owns 128 queries of one head. Each of its four warps takes 32, so that every fragment of
// K and V that it reads serves two products. K and V have a buffer each, and one fills while the
// other is multiplied. That makes 48 KB at most, and two blocks fit on any multiprocessor.

namespace rondo::flash {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
template <int kHeadSize>
constexpr int kRowsOfWarp = kOwnRows<kHeadSize> / kWarps;

// The softmax of rows that come in pieces. Exponents are in base 2, and relative to the largest so
// far; whenever that rises, what has been summed is scaled down to match.
template <int kHeadSize>
class RunningSoftmax {
 public:
  using Scores = Accumulator<kRowsOfWarp<kHeadSize>, kStepRows<kHeadSize>>;
  using Output = Accumulator<kRowsOfWarp<kHeadSize>, kHeadSize>;

  __device__ explicit RunningSoftmax(float scale) : scale_(scale * kLog2E) {
    for (float& max : max_) max = -FLT_MAX;  // finite, so that a row of -inf makes no NaN
  }

  // Before any score.
  __device__ void add_sink(float sink) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      max_[r] = sink * kLog2E;
      sum_[r] = Scores::column(0) == 0 ? 1 : 0;
    }
  }

  // Turns dot products into weights, and rescales `out` to suit them.
  __device__ void exponentiate(Scores& scores, Output& out) {
    float rescale[kRows];
    bool rose = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float max = scores(r, 0);
#pragma unroll
      for (int c = 1; c < Scores::kLaneColumns; ++c) max = fmaxf(max, scores(r, c));
      max = fmaxf(max_[r], reduce_lanes(max, Max{}, Scores::kLanesPerRow) * scale_);
      rose |= max > max_[r];
      rescale[r] = max > max_[r] ? fast_exp2(max_[r] - max) : 1;
      max_[r] = max;
      sum_[r] *= rescale[r];
    }
    if (__any_sync(kAllLanes, rose)) out.for_each([&](int r, int c) { out(r, c) *= rescale[r]; });
    scores.for_each([&](int r, int c) {
      scores(r, c) = fast_exp2(fmaf(scores(r, c), scale_, -max_[r]));
      sum_[r] += scores(r, c);
    });
  }

  // Divides `out` by its weights' sum, and writes the natural log-sum-exp of the first `rows` rows.
  __device__ void finish(Output& out, float* log_sum_exp, int rows) const {
    float inverse[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = reduce_lanes(sum_[r], Add{}, Scores::kLanesPerRow);
      inverse[r] = __fdividef(1, sum);
      if (out.column(0) == 0 && out.row(r) < rows) {
        log_sum_exp[out.row(r)] = (max_[r] + __log2f(sum)) * std::numbers::ln2_v<float>;
      }
    }
    out.for_each([&](int r, int c) { out(r, c) *= inverse[r]; });
  }

 private:
  static constexpr int kRows = Scores::kLaneRows;

  float scale_;
  float max_[kRows];
  float sum_[kRows] = {};  // of this lane's columns
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 2) attention_forward(const Attention op) {
  constexpr int kStep = kStepRows<kHeadSize>;
  constexpr int kOwn = kOwnRows<kHeadSize>;
  constexpr int kWarpRows = kRowsOfWarp<kHeadSize>;
  const Tile tile(op, TileOf::queries, kOwn);
  if (tile.is_empty()) return;
  const auto* qkv = static_cast<const T*>(op.qkv);
  const auto all_k = tile.keys(qkv, tile.head / tile.group());
  const auto all_v = tile.values(qkv, tile.head / tile.group());
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const Range queries = Range::of(tile.rows.begin + warp_row, kWarpRows);
  const Range all_keys = tile.mask.keys_seen_by(tile.rows);

  const SwizzledRows<T, kHeadSize> q(0);
  const auto k = q.from(kOwn);
  const auto v = k.from(kStep);
  q.template load_async<kOwn, kThreads>(tile.queries(qkv, tile.head), tile.rows.begin);
  k.template load_async<kStep, kThreads>(all_k, all_keys.begin);

  RunningSoftmax<kHeadSize> softmax(op.scale);
  if (op.sinks != nullptr) softmax.add_sink(static_cast<const T*>(op.sinks)[tile.head]);
  Accumulator<kWarpRows, kHeadSize> out;
  for (int first = all_keys.begin; first < all_keys.end; first += kStep) {
    const Range keys = Range::of(first, kStep);
    const bool has_work = tile.mask.sees_any(queries, keys);
    Accumulator<kWarpRows, kStep> scores;

    await_copies();  // K is here, and V's buffer is free
    v.template load_async<kStep, kThreads>(all_v, first);
    if (has_work) dot_rows(scores, q.from(warp_row), k);

    await_copies();  // and the other way round
    if (keys.end < all_keys.end) k.template load_async<kStep, kThreads>(all_k, keys.end);
    if (has_work) {
      apply_mask<TileOf::queries>(scores, tile.mask, queries, keys);
      softmax.exponentiate(scores, out);
      add_weighted_rows(out, scores, v);
    }
  }
  softmax.finish(out, tile.statistics(op.log_sum_exp, tile.head) + queries.begin,
                 tile.mask.length - queries.begin);
  q.from(warp_row).store(out, tile.outputs(static_cast<T*>(op.out), tile.head), queries.begin);
}

}  // namespace

void forward(CudaStream& stream, const Attention& op) {
  with_flash_types(op, [&]<class T, int kHeadSize>() {
    const Grid grid{
        Tile::blocks(op, TileOf::queries, kOwnRows<kHeadSize>), kThreads,
        (kOwnRows<kHeadSize> + 2 * kStepRows<kHeadSize>)*SwizzledRows<T, kHeadSize>::kRowBytes};
    launch_grid(stream, "attention", attention_forward<T, kHeadSize>, grid, op);
  });
}

}  // namespace rondo::flash
