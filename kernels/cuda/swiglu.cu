#include "rondo/core/cuda/pack.cuh"
#include "rondo/kernels/cuda/exp.cuh"
#include "rondo/kernels/swiglu.h"

// A thread for each pack of the result.

namespace rondo {
namespace {

template <class T>
__global__ void swiglu_forward(const SwigluForward op) {
  const auto [row, column] = pack_position<T>(op.width);
  if (row >= op.rows) return;
  const T* gate_up = row_of<T>(op.gate_up, row, 2 * op.width);
  const auto gate = Pack<T>::load(gate_up, column, op.width);
  const auto up = Pack<T>::load(gate_up + op.width, column, op.width);
  float y[kPackSize<T>];
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) y[i] = gate[i] * fast_sigmoid(gate[i]) * up[i];
  Pack<T>::rounded(y).store(row_of<T>(op.y, row, op.width), column, op.width);
}

template <class T>
__global__ void swiglu_backward(const SwigluBackward op) {
  const auto [row, column] = pack_position<T>(op.width);
  if (row >= op.rows) return;
  const T* gate_up = row_of<T>(op.gate_up, row, 2 * op.width);
  const auto gate = Pack<T>::load(gate_up, column, op.width);
  const auto up = Pack<T>::load(gate_up + op.width, column, op.width);
  const auto dy = Pack<T>::load(row_of<T>(op.dy, row, op.width), column, op.width);
  float dgate[kPackSize<T>];
  float dup[kPackSize<T>];
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    const float open = fast_sigmoid(gate[i]);
    dgate[i] = dy[i] * up[i] * open * (1 + gate[i] * (1 - open));
    dup[i] = dy[i] * gate[i] * open;
  }
  T* dgate_up = row_of<T>(op.dgate_up, row, 2 * op.width);
  Pack<T>::rounded(dgate).store(dgate_up, column, op.width);
  Pack<T>::rounded(dup).store(dgate_up + op.width, column, op.width);
}

}  // namespace

void SwigluForward::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "swiglu", swiglu_forward<T>, grid_of_packs<T>(rows, width), *this);
  });
}

void SwigluBackward::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "swiglu backward", swiglu_backward<T>, grid_of_packs<T>(rows, width),
                *this);
  });
}

}  // namespace rondo
