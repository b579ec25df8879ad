#pragma once

#include "rondo/kernels/convolution.h"

namespace rondo {

/// Queues a pass in cuDNN, with a deterministic algorithm and no TF32. The pass writes one of x,
/// weight and y, which then stands for its gradient, and may add to y. The weights have their
/// channels last. Returns false if cuDNN has no such algorithm within the workspace.
///
/// The library is loaded on first use, so a program that never gets here does not need it. Throws
/// if it cannot be, or if the build has no cuDNN.
bool convolve_in_cudnn(CudaStream& stream, const Conv& conv, ConvPass pass, const void* x,
                       const void* weight, const void* y, bool accumulate = false);

}  // namespace rondo
