#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

/// See `short_conv`. Backwards, `x` is the result's gradient and `y` the input's.
struct ShortConv {
  DType dtype;
  std::int64_t tokens, width, taps;
  const std::int32_t* positions;
  const void* x;       // [tokens, width]
  const void* weight;  // [taps, width]
  void* y;
  bool is_backwards = false;

  /// The row of `x` that is `lag` from that one of `y`, or -1 if their sequence ends first.
  constexpr std::int64_t source(std::int64_t row, std::int64_t lag) const {
    const std::int64_t later = is_backwards ? row + lag : row;
    if (later >= tokens || later < lag || positions[later] < lag) return -1;
    return is_backwards ? later : row - lag;
  }

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct ShortConvGradient {
  ShortConv op;     // forwards; `y` has the result's gradient
  float* dweight;   // added to
  float* partials;  // workspace [partial_sums(tokens), taps, width]

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
