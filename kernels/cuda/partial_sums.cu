#include "rondo/kernels/cuda/partial_sums.cuh"

namespace rondo {
namespace {

constexpr int kColumns = kWarpSize;
constexpr int kRowsAtOnce = 16;

__global__ void add_rows(const float* partials, std::int64_t count, std::int64_t stride,
                         float* total, std::int64_t width) {
  const std::int64_t column = thread_index();
  float sum[1] = {};
  if (column < width) {
    for (std::int64_t row = threadIdx.y; row < count; row += kRowsAtOnce) {
      sum[0] += partials[row * stride + column];
    }
  }
  sum_along_y(sum);
  if (threadIdx.y == 0 && column < width) total[column] += sum[0];
}

}  // namespace

void add_partial_sums(CudaStream& stream, const float* partials, std::int64_t count,
                      std::int64_t stride, float* total, std::int64_t width) {
  launch_grid(stream, "adding partial sums", add_rows,
              {ceil_div(width, kColumns), dim3(kColumns, kRowsAtOnce)}, partials, count, stride,
              total, width);
}

}  // namespace rondo
