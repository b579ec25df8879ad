#pragma once

#include <cmath>
#include <numbers>

#include "rondo/kernels/cuda/attention.cuh"
#include "rondo/kernels/cuda/exp.cuh"
#include "rondo/kernels/cuda/swizzled_rows.cuh"
#include "rondo/kernels/cuda/tensor_core.cuh"

// The parts of FlashAttention-2 (arXiv 2307.08691) that forward and backward share. A block owns
// 128 rows, split among its warps, and streams the rows that they meet through shared memory.
// Scores stay in registers from the product that makes them to the one that uses them.

namespace rondo::flash {

/// Heads of 256 have half as many, or neither registers nor shared memory would hold them.
template <int kHeadSize>
constexpr int kOwnRows = kHeadSize == 256 ? 64 : 128;
/// Rows streamed in a step: 8 KB, at any head size.
template <int kHeadSize>
constexpr int kStepRows = 4096 / kHeadSize;

/// Calls `body.operator()<T, kHeadSize>()`, for an `op` that flash attention handles.
template <class Body>
void with_flash_types(const Attention& op, const Body& body) {
  const auto with_type = [&]<class T>(T) {
    if (op.heads.size == 256) return body.template operator()<T, 256>();
    op.heads.size == 64 ? body.template operator()<T, 64>() : body.template operator()<T, 128>();
  };
  op.dtype == DType::bf16 ? with_type(__nv_bfloat16{}) : with_type(__half{});
}

/// A warp's 16 rows, kept in registers as a left factor.
template <int kHeadSize>
class RegisterRows {
 public:
  template <class T>
  __device__ explicit RegisterRows(const SwizzledRows<T, kHeadSize>& rows) {
#pragma unroll
    for (int j = 0; j < kHeadSize / kFragmentSize; ++j) fragments_[j] = rows.left(0, j);
  }

  __device__ Fragment left(int /*i*/, int j) const { return fragments_[j]; }

 private:
  Fragment fragments_[kHeadSize / kFragmentSize];
};

/// dots += own streamed'.
template <int kRows, int kStreamed, class OwnRows, class T, int kHeadSize>
__device__ void dot_rows(Accumulator<kRows, kStreamed>& dots, const OwnRows& own,
                         const SwizzledRows<T, kHeadSize>& streamed) {
#pragma unroll
  for (int k = 0; k < kHeadSize / kFragmentSize; ++k) {
    Fragment a[kRows / kFragmentSize];
#pragma unroll
    for (int m = 0; m < kRows / kFragmentSize; ++m) a[m] = own.left(m, k);
#pragma unroll
    for (int n = 0; n < kStreamed / kFragmentSize; ++n) {
      const Fragment b = streamed.right_transposed(n, k);
#pragma unroll
      for (int m = 0; m < kRows / kFragmentSize; ++m) dots.template add_product<T>(m, n, a[m], b);
    }
  }
}

/// sums += weights streamed, with the weights rounded to T.
template <int kRows, int kStreamed, class T, int kHeadSize>
__device__ void add_weighted_rows(Accumulator<kRows, kHeadSize>& sums,
                                  const Accumulator<kRows, kStreamed>& weights,
                                  const SwizzledRows<T, kHeadSize>& streamed) {
#pragma unroll
  for (int k = 0; k < kStreamed / kFragmentSize; ++k) {
    Fragment a[kRows / kFragmentSize];
#pragma unroll
    for (int m = 0; m < kRows / kFragmentSize; ++m) a[m] = weights.template rounded<T>(m, k);
#pragma unroll
    for (int n = 0; n < kHeadSize / kFragmentSize; ++n) {
      const Fragment b = streamed.right(k, n);
#pragma unroll
      for (int m = 0; m < kRows / kFragmentSize; ++m) sums.template add_product<T>(m, n, a[m], b);
    }
  }
}

/// Sets the scores that are not seen to -inf. Away from the diagonal it returns at once.
template <TileOf kRowsAre, class Scores>
__device__ void apply_mask(Scores& scores, const Mask& mask, Range queries, Range keys) {
  if (mask.sees_all(queries, keys)) return;
  scores.for_each([&](int r, int c) {
    const bool seen = kRowsAre == TileOf::queries
                          ? mask.sees(queries.begin + scores.row(r), keys.begin + scores.column(c))
                          : mask.sees(queries.begin + scores.column(c), keys.begin + scores.row(r));
    if (!seen) scores(r, c) = -INFINITY;
  });
}

}  // namespace rondo::flash
