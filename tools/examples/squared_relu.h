#pragma once

#include <algorithm>

#include "rondo/kernels/custom_op.h"
#include "rondo/kernels/ops.h"

// An op of one's own, in fp32: max(x, 0)^2. Its forward is a kernel, and its backward is other ops.

inline void squared_relu_on_cpu(std::span<const rondo::KernelTensor> tensors) {
  const std::span<const float> x = tensors[0].elements<float>();
  const std::span<float> y = tensors[1].elements<float>();
  for (std::size_t i = 0; i < x.size(); ++i) y[i] = std::max(x[i], 0.0F) * std::max(x[i], 0.0F);
}

void squared_relu_on_cuda(std::span<const rondo::KernelTensor> tensors, void* stream);

inline rondo::Tensor squared_relu(const rondo::Tensor& x) {
  rondo::CustomKernel kernel{.cpu = squared_relu_on_cpu};
#if RONDO_CUDA
  kernel.cuda = squared_relu_on_cuda;
#endif
  const rondo::Tensor y = empty(x.shape(), x.dtype());
  run_kernel("squared_relu", {x, y}, kernel);
  return with_backward("squared_relu", {x}, y,
                       [x](const rondo::Tensor& dy) { return std::vector{2 * relu(x) * dy}; });
}
