#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/reduce.h"

// A part of a contiguous row goes to a warp, or if it is short, to some of its lanes. Otherwise a
// thread goes down a part of a pack of columns. Both load several packs before they use any.

namespace rondo {
namespace {

constexpr int kInFlight = 4;

// A running sum, or the largest number so far and its entry within the part.
template <bool kIsSum>
struct Running {
  float value = kIsSum ? 0 : -INFINITY;
  int entry = 0;

  // Entries come in order.
  __device__ void take(float next, int next_entry) {
    if constexpr (kIsSum) {
      value += next;
    } else if (!isnan(value) && !(next <= value)) {
      value = next;
      entry = next_entry;
    }
  }

  __device__ void join(Running other) {
    if (other.entry < entry) {
      const Running later = *this;
      *this = other;
      other = later;
    }
    take(other.value, other.entry);
  }
};

struct Part {
  std::int64_t i, first;
  int count;
};

// Spare threads get an empty part.
__device__ Part part_of(const ReduceParts& op, std::int64_t task) {
  const std::int64_t i = task / op.parts();
  const std::int64_t first = (task - i * op.parts()) * op.part_length();
  return {i, first, i < op.outer ? static_cast<int>(min(op.part_length(), op.length - first)) : 0};
}

template <class T, bool kIsSum, int N = kPackSize<T>>
__global__ void reduce_rows(const ReduceParts op, int lanes) {
  const std::int64_t task = thread_index() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  const Part part = part_of(op, task);
  const T* x = row_of<T>(op.x, part.i, op.length) + part.first;
  Running<kIsSum> running;
  for (int first = lane * N; first < part.count; first += kInFlight * lanes * N) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int p = 0; p < kInFlight; ++p)
      packs[p] = Pack<T>::load(x, first + p * lanes * N, part.count);
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const int entry = first + p * lanes * N + j;
        if (kIsSum || entry < part.count)
          running.take(kIsSum ? packs[p][j] : op.sign() * packs[p][j], entry);
      }
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    running.join({__shfl_xor_sync(kAllLanes, running.value, distance),
                  kIsSum ? 0 : __shfl_xor_sync(kAllLanes, running.entry, distance)});
  }
  if (lane != 0 || part.i >= op.outer) return;
  if (kIsSum) {
    op.out[task] = running.value / op.divisor;
  } else {
    op.store_extreme(task, running.value, part.i, part.first + running.entry, 0);
  }
}

template <class T, bool kIsSum, int N = kPackSize<T>>
__global__ void reduce_columns(const ReduceParts op) {
  const auto [task, column] = pack_position<T>(op.inner);
  const Part part = part_of(op, task);
  if (part.i >= op.outer) return;
  const T* x = row_of<T>(op.x, part.i * op.length + part.first, op.inner);
  Running<kIsSum> running[N];
  for (int first = 0; first < part.count; first += kInFlight) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int p = 0; p < kInFlight; ++p)
      packs[p] =
          Pack<T>::load(x + (first + p) * op.inner, column, first + p < part.count ? op.inner : 0);
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (kIsSum || first + p < part.count)
          running[k].take(kIsSum ? packs[p][k] : op.sign() * packs[p][k], first + p);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < N; k += 4) {
    float sums[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (kIsSum) {
        sums[j] = running[k + j].value / op.divisor;
      } else if (column + k + j < op.inner) {
        op.store_extreme(task * op.inner + column + k + j, running[k + j].value, part.i,
                         part.first + running[k + j].entry, column + k + j);
      }
    }
    if (kIsSum) Pack<float>::rounded(sums).store(op.out + task * op.inner, column + k, op.inner);
  }
}

}  // namespace

void ReduceParts::cuda(CudaStream& stream) const {
  const bool is_sum = reducer == Reducer::sum;
  with_cuda_type(dtype, [&]<class T>(T) {
    if (inner != 1) {
      return launch_grid(stream, "a reduction",
                         is_sum ? reduce_columns<T, true> : reduce_columns<T, false>,
                         grid_of_packs<T>(outer * parts(), inner), *this);
    }
    const auto packs = std::clamp<std::int64_t>(ceil_div(length, kPackSize<T>), 1, kWarpSize);
    const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(packs)));
    launch_grid(stream, "a reduction", is_sum ? reduce_rows<T, true> : reduce_rows<T, false>,
                grid_of_threads(outer * parts() * lanes), *this, lanes);
  });
}

}  // namespace rondo
