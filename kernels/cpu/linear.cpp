#include "rondo/kernels/linear.h"

#include <algorithm>

#include "rondo/core/elementwise.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

namespace rondo {

void BiasForward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      convert(bias, dtype, element_at(out, dtype, row * width), dtype, width);
  });
}

void BiasBackward::cpu() const {
  const std::int64_t grain = rows_per_partial_sum(rows, width);
  parallel_for(rows, grain, [&](std::int64_t begin, std::int64_t end) {
    float* partial = partials + begin / grain * width;
    std::fill_n(partial, width, 0.0F);
    for (std::int64_t row = begin; row < end; ++row)
      Sum{DType::fp32, partial, element_at(dy, dtype, row * width), dtype, partial, width}.cpu();
  });
  add_partial_sums(partials, ceil_div(rows, grain), width, dbias, width);
}

}  // namespace rondo
