#include "rondo/core/cuda/pack.cuh"
#include "rondo/core/weight_formats.h"

// A thread for each word of codes, so that a warp reads a whole line and writes several.

namespace rondo {
namespace {

constexpr int kCodesPerWord = 8;

struct Levels {
  float of_code[16];
};

template <class T, WeightFormat kFormat>
__global__ void expand(const Expand op, const __grid_constant__ Levels given) {
  constexpr int N = kPackSize<T>;
  __shared__ float levels[16];  // lanes ask for different ones, which constant memory serialises
  if (threadIdx.x < 16) levels[threadIdx.x] = given.of_code[threadIdx.x];
  __syncthreads();
  const std::int64_t index = thread_index() * kCodesPerWord;
  if (index >= op.count || op.idle.contain(index)) return;

  const FourBitTensor tensor{kFormat, op.tensor.elements};
  const std::int64_t number = (op.first + index) / tensor.elements;
  const std::int64_t own = op.first + index - number * tensor.elements;
  const std::uint8_t* data = op.data + number * tensor.bytes();
  const std::uint32_t codes = reinterpret_cast<const std::uint32_t*>(data)[own / kCodesPerWord];
  const float scale = tensor.scale(data, own / tensor.block());
#pragma unroll
  for (int first = 0; first < kCodesPerWord; first += N) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = levels[codes >> 4 * (first + i) & 15] * scale;
    Pack<T>::rounded(values).store(static_cast<T*>(op.out), index + first, op.count);
  }
}

}  // namespace

void Expand::cuda(CudaStream& stream) const {
  const auto levels = std::bit_cast<Levels>(levels_of(tensor.format));
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "expanding weights",
                tensor.format == WeightFormat::nf4 ? expand<T, WeightFormat::nf4>
                                                   : expand<T, WeightFormat::mxfp4>,
                grid_of_threads(count / kCodesPerWord), *this, levels);
  });
}

}  // namespace rondo
