#include <cmath>

#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/routing.h"

namespace rondo {
namespace {

constexpr int kWarps = kDefaultThreads / kWarpSize;

struct Candidate {
  float score;
  int expert;

  __device__ bool comes_before(Candidate other) const {
    return score > other.score || (score == other.score && expert < other.expert);
  }
};

// A warp for each token. Each round takes the best of those that come after the last one taken.
__global__ void choose_experts(const ChooseExperts op) {
  const std::int64_t token = thread_index() / kWarpSize;
  if (token >= op.tokens) return;
  const int lane = threadIdx.x % kWarpSize;
  Candidate last{INFINITY, -1};
  for (int round = 0; round < op.count; ++round) {
    Candidate best{-INFINITY, op.experts};
    for (int expert = lane; expert < op.experts; expert += kWarpSize) {
      const Candidate own{fmaxf(op.scores[token * op.experts + expert], -INFINITY), expert};
      if (last.comes_before(own) && own.comes_before(best)) best = own;
    }
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      const Candidate other{__shfl_xor_sync(kAllLanes, best.score, distance),
                            __shfl_xor_sync(kAllLanes, best.expert, distance)};
      if (other.comes_before(best)) best = other;
    }
    last = best;
    if (lane == 0) op.chosen[token * op.count + round] = best.expert;
  }
}

// A counting sort with a block for each expert, whose warps share out the choices in order.
__global__ void group_tokens(const GroupTokens op) {
  __shared__ int lower_in[kWarps];
  __shared__ int own_in[kWarps];
  const int expert = blockIdx.x;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const std::int64_t choices = op.tokens * op.count;
  const std::int64_t share = round_up(ceil_div(choices, kWarps), kWarpSize);
  const std::int64_t end = std::min(choices, (warp + 1) * share);

  int lower = 0;
  int own = 0;
  for (std::int64_t i = warp * share + lane; i < end; i += kWarpSize) {
    lower += op.chosen[i] < expert ? 1 : 0;
    own += op.chosen[i] == expert ? 1 : 0;
  }
  lower = reduce_lanes(lower, Add{});
  own = reduce_lanes(own, Add{});
  if (lane == 0) {
    lower_in[warp] = lower;
    own_in[warp] = own;
  }
  __syncthreads();
  int next = 0;
  for (int other = 0; other < kWarps; ++other)
    next += lower_in[other] + (other < warp ? own_in[other] : 0);
  if (threadIdx.x == 0) op.offsets[expert] = next;
  if (threadIdx.x == 0 && expert == 0) op.offsets[op.experts] = static_cast<int>(choices);

  for (std::int64_t i = warp * share + lane; i - lane < end; i += kWarpSize) {
    const bool is_own = i < end && op.chosen[i] == expert;
    const unsigned lanes = __ballot_sync(kAllLanes, is_own);
    if (is_own) {
      const int copy = op.copies[i] = next + __popc(lanes & ((1U << lane) - 1));
      const int token = op.token_of_copy[copy] = static_cast<int>(i) / op.count;
      op.expert_of_copy[copy] = expert;
      op.mask[std::int64_t{token} * op.experts + expert] = 1;
    }
    next += __popc(lanes);
  }
}

template <class T>
__global__ void sum_copies(const SumCopies op) {
  const auto [token, column] = pack_position<T>(op.width);
  if (token >= op.tokens) return;
  float sum[kPackSize<T>] = {};
  const auto add = [&, column = column](const T* row) {
    const auto pack = Pack<T>::load(row, column, op.width);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) sum[i] += pack[i];
  };
  for (int j = 0; j < op.count; ++j)
    add(row_of<T>(op.rows, op.copies[token * op.count + j], op.width));
  if (op.residual != nullptr) add(row_of<T>(op.residual, token, op.width));
  Pack<T>::rounded(sum).store(row_of<T>(op.out, token, op.width), column, op.width);
}

}  // namespace

void ChooseExperts::cuda(CudaStream& stream) const {
  launch_grid(stream, "choosing experts", choose_experts, grid_of_threads(tokens * kWarpSize),
              *this);
}

void GroupTokens::cuda(CudaStream& stream) const {
  launch_grid(stream, "grouping tokens", group_tokens, {experts, kDefaultThreads}, *this);
}

void SumCopies::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "summing experts", sum_copies<T>, grid_of_packs<T>(tokens, width), *this);
  });
}

}  // namespace rondo
