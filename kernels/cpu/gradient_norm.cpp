#include "rondo/kernels/gradient_norm.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "rondo/core/parallel.h"

namespace rondo {
namespace {

constexpr std::int64_t kRun = 1024;
constexpr std::int64_t kLanes = 16;  // independent sums, which the compiler puts in vectors

double finish_piece(const FinishGradient& op, std::int64_t begin, std::int64_t end) {
  std::array<double, kLanes> squares{};
  std::array<float, kRun> rounded;
  for (std::int64_t first = begin; first < end; first += kRun) {
    const std::int64_t size = std::min(kRun, end - first);
    void* gradient = element_at(op.gradient, op.dtype, first);
    if (op.gradient != op.sum) convert(op.sum + first, DType::fp32, gradient, op.dtype, size);
    if (size < kRun) rounded.fill(0);
    convert(gradient, op.dtype, rounded.data(), DType::fp32, size);
    for (std::int64_t i = 0; i < kRun; i += kLanes) {
      for (std::int64_t lane = 0; lane < kLanes; ++lane)
        squares[lane] += double{rounded[i + lane]} * rounded[i + lane];
    }
  }
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

}  // namespace

void FinishGradient::cpu() const {
  const std::int64_t grain = std::max(kRun, round_up(ceil_div(count, partial_count(count)), kRun));
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    partials[begin / grain] = finish_piece(*this, begin, end);
  });
  *sum_of_squares = std::accumulate(partials, partials + ceil_div(count, grain), 0.0);
}

}  // namespace rondo
