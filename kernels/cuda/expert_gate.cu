#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/cuda/reduce.cuh"
#include "rondo/kernels/cuda/exp.cuh"
#include "rondo/kernels/expert_gate.h"

// Forward has a thread for each pack of the result. Backward has a warp for each copy, since the
// gradient of its weight is a sum over its row.

namespace rondo {
namespace {

// Where the two packs lie that hold the gates and the inputs from `column` on.
template <class T, bool kClamped>
struct PairLayout {
  static constexpr int N = kPackSize<T>;

  __device__ static std::int64_t first(int pack, std::int64_t column, std::int64_t width) {
    return kClamped ? 2 * column + pack * N : pack * width + column;
  }
  __device__ static std::int64_t end(int pack, std::int64_t width) {
    return kClamped ? 2 * width : (pack + 1) * width;
  }
  /// Among the elements of both.
  __device__ static int gate(int i) { return kClamped ? 2 * i : i; }
  __device__ static int up(int i) { return kClamped ? 2 * i + 1 : N + i; }

  __device__ static void load(const ExpertGate& op, std::int64_t copy, std::int64_t column,
                              float (&both)[2 * N]) {
    const T* row = row_of<T>(op.gate_up, copy, 2 * op.width);
    const Pack<T> packs[] = {Pack<T>::load(row, first(0, column, op.width), end(0, op.width)),
                             Pack<T>::load(row, first(1, column, op.width), end(1, op.width))};
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) both[i] = packs[i / N][i % N];
  }
};

// The result is gate * opening * up. Comparisons keep NaN.
template <bool kClamped>
struct Factors {
  __device__ Factors(float raw_gate, float raw_up)
      : gate_is_cut(kClamped && raw_gate > kGateLimit),
        up_is_cut(kClamped && fabsf(raw_up) > kGateLimit),
        gate(gate_is_cut ? kGateLimit : raw_gate),
        up(kClamped ? (up_is_cut ? copysignf(kGateLimit, raw_up) : raw_up) + 1 : raw_up),
        sharp(kClamped ? gate * kGateSharpness : gate),
        opening(fast_sigmoid(sharp)) {}

  bool gate_is_cut, up_is_cut;
  float gate, up, sharp, opening;
};

template <class T, bool kClamped>
__global__ void expert_gate_forward(const ExpertGateForward kernel) {
  using Layout = PairLayout<T, kClamped>;
  const ExpertGate& op = kernel.op;
  const auto [copy, column] = pack_position<T>(op.width);
  if (copy >= op.copies) return;
  float both[2 * Layout::N];
  Layout::load(op, copy, column, both);
  const float weight = op.weights[op.weight_index(copy)];
  float y[Layout::N];
#pragma unroll
  for (int i = 0; i < Layout::N; ++i) {
    const Factors<kClamped> x(both[Layout::gate(i)], both[Layout::up(i)]);
    y[i] = x.gate * x.opening * x.up * weight;
  }
  Pack<T>::rounded(y).store(row_of<T>(kernel.y, copy, op.width), column, op.width);
}

template <class T, bool kClamped>
__global__ void expert_gate_backward(const ExpertGateBackward kernel) {
  using Layout = PairLayout<T, kClamped>;
  constexpr int N = Layout::N;
  const ExpertGate& op = kernel.op;
  const std::int64_t copy = thread_index() / kWarpSize;
  if (copy >= op.copies) return;
  const int lane = threadIdx.x % kWarpSize;
  const float weight = op.weights[op.weight_index(copy)];
  float dweight = 0;
  for (std::int64_t column = lane * N; column < op.width; column += kWarpSize * N) {
    float both[2 * N];
    Layout::load(op, copy, column, both);
    const auto dy = Pack<T>::load(row_of<T>(kernel.dy, copy, op.width), column, op.width);
    float dboth[2][N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int gate = Layout::gate(i);
      const int up = Layout::up(i);
      const Factors<kClamped> x(both[gate], both[up]);
      const float passed = dy[i] * x.opening;
      dweight += passed * x.gate * x.up;
      dboth[gate / N][gate % N] =
          x.gate_is_cut ? 0 : passed * weight * x.up * (1 + x.sharp * (1 - x.opening));
      dboth[up / N][up % N] = x.up_is_cut ? 0 : passed * weight * x.gate;
    }
#pragma unroll
    for (int pack = 0; pack < 2; ++pack) {
      Pack<T>::rounded(dboth[pack])
          .store(row_of<T>(kernel.dgate_up, copy, 2 * op.width),
                 Layout::first(pack, column, op.width), Layout::end(pack, op.width));
    }
  }
  dweight = reduce_lanes(dweight, Add{});
  if (lane == 0) kernel.dweights[op.weight_index(copy)] = dweight;
}

}  // namespace

void ExpertGateForward::cuda(CudaStream& stream) const {
  with_cuda_type(op.dtype, [&]<class T>(T) {
    launch_grid(stream, "expert gate",
                op.is_clamped ? expert_gate_forward<T, true> : expert_gate_forward<T, false>,
                grid_of_packs<T>(op.copies, op.width), *this);
  });
}

void ExpertGateBackward::cuda(CudaStream& stream) const {
  with_cuda_type(op.dtype, [&]<class T>(T) {
    launch_grid(stream, "expert gate backward",
                op.is_clamped ? expert_gate_backward<T, true> : expert_gate_backward<T, false>,
                grid_of_threads(op.copies * kWarpSize), *this);
  });
}

}  // namespace rondo
