#include "rondo/runtime/gradient_shares.h"

#include <cmath>
#include <numeric>
#include <unordered_map>

#include "rondo/core/elementwise.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/kernels/gradient_norm.h"

namespace rondo {
namespace {

// Adds the fp32 `share` to `gradient`, and returns the result's sum of squares. Overwrites `share`.
double add_dense(const Tensor& gradient, const Tensor& share) {
  auto* sum = address_of<float>(share);
  const std::int64_t count = share.numel();
  Sum{.a = sum, .b = address_of(gradient), .b_dtype = gradient.dtype(), .out = sum, .count = count}
      .cpu();
  std::vector<double> partials(FinishGradient::partial_count(count));
  double sum_of_squares = 0;
  FinishGradient{sum,  gradient.dtype(), address_of(gradient), partials.data(), &sum_of_squares,
                 count}
      .cpu();
  return sum_of_squares;
}

}  // namespace

double combine_gradient_shares(Call& call) {
  std::vector<double> sums;  // of each block's squares, in the order first met
  std::unordered_map<const ParameterBlock*, std::size_t> places;
  for (int layer = call.layers().size() - 1; layer >= 0; --layer) {
    const std::vector<BlockUse>& uses = call.layers()[layer].blocks;
    for (std::size_t i = 0; i < uses.size(); ++i) {
      if (!uses[i].needs_gradient) continue;
      ParameterBlock& block = *uses[i].block;
      if (places.emplace(&block, sums.size()).second) sums.push_back(0);
      double& sum = sums[places[&block]];
      const GradientShare share = std::exchange(call.share(layer, i), {});
      if (share.sum_of_squares.defined()) {
        sum = share.sum_of_squares.elements<double>()[0];
      } else if (share.dense.defined()) {
        sum = add_dense(block.gradient(), share.dense);
      } else {
        sum += share.sparse.add_to(block.gradient());
      }
    }
  }
  // A correction can leave a sum that should be 0 just below it. NaN stays NaN.
  return std::sqrt(std::abs(std::accumulate(sums.begin(), sums.end(), 0.0)));
}

}  // namespace rondo
