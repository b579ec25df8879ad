#include "rondo/kernels/custom_op.h"

namespace {

__global__ void square_positives(const float* x, float* y, std::size_t count) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] < 0 ? 0 : x[i] * x[i];
}

}  // namespace

void squared_relu_on_cuda(std::span<const rondo::KernelTensor> tensors, void* stream) {
  constexpr unsigned kThreads = 256;
  const std::span<const float> x = tensors[0].elements<float>();
  if (x.empty()) return;
  const auto blocks = static_cast<unsigned>((x.size() + kThreads - 1) / kThreads);
  square_positives<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      x.data(), tensors[1].elements<float>().data(), x.size());
}
