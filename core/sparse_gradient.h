#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "rondo/core/tensor.h"

namespace rondo {

/// The gradient of a block of which few rows are used, summed in fp32 on the host. A dense sum
/// would cost four more bytes for every weight of an embedding.
class SparseGradient {
 public:
  /// Adds `width` values to the block's elements from `offset` on.
  void add(std::int64_t offset, const void* values, DType dtype, std::int64_t width);

  /// Adds the sums to the block's dense host `gradient`. Returns by how much that changed the sum
  /// of its squares.
  double add_to(const Tensor& gradient) const;

 private:
  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<float>> rows_;  // by offset and width
};

}  // namespace rondo
