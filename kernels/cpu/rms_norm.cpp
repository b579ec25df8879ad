#include "rondo/kernels/rms_norm.h"

#include <algorithm>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/rms_norm.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/rms_norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

void rms_norm_forward(const RmsNormForward op, std::int64_t begin, std::int64_t end) {
  const InputRow weight(op.weight, op.dtype, 0, op.width);
  for (std::int64_t row = begin; row < end; ++row) {
    const std::int64_t first = row * op.width;
    InputRow x(op.x, op.dtype, first, op.width);
    if (const InputRow residual(op.residual, op.dtype, first, op.width); residual) {
      const OutputRow sum(op.sum, op.dtype, first, op.width);
      for (std::int64_t i = 0; i < op.width; i += kLanes)
        sum.store(i, x.load(i) + residual.load(i));
      x = InputRow(op.sum, op.dtype, first, op.width);
    }
    op.inverse_rms[row] = inverse_rms_of(x, op.eps);
    normalize(x, op.inverse_rms[row], weight, {op.y, op.dtype, first, op.width});
  }
}

void rms_norm_backward(const RmsNormBackward op, std::int64_t begin, std::int64_t end,
                       float* partial) {
  if (partial != nullptr) std::fill_n(partial, op.width, 0.0F);
  for (std::int64_t row = begin; row < end; ++row) {
    const std::int64_t first = row * op.width;
    normalize_backward({op.sum, op.dtype, first, op.width}, op.inverse_rms[row],
                       {op.weight, op.dtype, 0, op.width}, {op.dy, op.dtype, first, op.width},
                       {op.dsum, op.dtype, first, op.width}, {op.dx, op.dtype, first, op.width},
                       {partial, DType::fp32, 0, op.width});
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(rms_norm_forward);
HWY_EXPORT(rms_norm_backward);

void RmsNormForward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(rms_norm_forward)(*this, begin, end);
  });
}

void RmsNormBackward::cpu() const {
  const std::int64_t grain = rows_per_partial_sum(rows, width);
  parallel_for(rows, grain, [&](std::int64_t begin, std::int64_t end) {
    float* partial = partials != nullptr ? partials + begin / grain * width : nullptr;
    HWY_DYNAMIC_DISPATCH(rms_norm_backward)(*this, begin, end, partial);
  });
  add_partial_sums(partials, ceil_div(rows, grain), width, dweight, width);
}

}  // namespace rondo
#endif
