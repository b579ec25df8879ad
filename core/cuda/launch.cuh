#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "rondo/core/cuda/stream.h"
#include "rondo/core/error.h"
#include "rondo/core/numeric.h"

namespace rondo {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
/// What a block may use on every supported card: sm_86 and sm_89 have the least.
constexpr int kMaxSharedBytes = 99 * 1024;
/// For kernels whose threads work alone.
constexpr int kDefaultThreads = 256;

/// Calls `body` with a value of the CUDA type that holds `dtype`.
template <class Body>
void with_cuda_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::fp32:
      return body(float{});
    case DType::bf16:
      return body(__nv_bfloat16{});
    case DType::fp16:
      return body(__half{});
    default:
      throw InputError("expected fp32, bf16 or fp16, found " + std::string(to_string(dtype)));
  }
}

/// Grids have one dimension, since the others end at 65,535.
struct Grid {
  std::int64_t blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
};

/// At least `count` threads, which number themselves with `thread_index`.
inline Grid grid_of_threads(std::int64_t count) {
  return {ceil_div(count, kDefaultThreads), kDefaultThreads};
}

__device__ inline std::int64_t thread_index() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/// Whole warps, with a thread for each of `count` items if `most` allows it.
constexpr unsigned threads_for(std::int64_t count, int most) {
  return std::clamp<std::int64_t>(round_up(count, kWarpSize), kWarpSize, most);
}

/// Queues `kernel`, unless the grid is empty. Throws DeviceError, naming `what`, if CUDA refuses.
template <class... Parameters, class... Arguments>
void launch_grid(CudaStream& stream, const char* what, void (*kernel)(Parameters...),
                 const Grid& grid, const Arguments&... arguments) {
  constexpr std::size_t kSharedBytesWithoutOptIn = 48 * 1024;
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    check_cuda(cudaErrorInvalidConfiguration, what);
  }
  const cudaStream_t handle = stream.handle();
  // The opt-in belongs to the current device. It is repeated, which needs no state, and always
  // asks for the same, so that another thread's launch never lowers it.
  if (grid.shared_bytes > kSharedBytesWithoutOptIn) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes),
        what);
  }
  const auto blocks = static_cast<unsigned>(grid.blocks);
  kernel<<<blocks, grid.threads, grid.shared_bytes, handle>>>(arguments...);
  check_cuda(cudaGetLastError(), what);
}

}  // namespace rondo
