#include "rondo/kernels/short_conv.h"

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/short_conv.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

// sums += a * b, over a row of each.
HWY_INLINE void add_products(const ShortConv& op, const void* a, std::int64_t a_row, const void* b,
                             std::int64_t b_row, float* sums) {
  const InputRow first(a, op.dtype, a_row * op.width, op.width);
  const InputRow second(b, op.dtype, b_row * op.width, op.width);
  const OutputRow all(sums, DType::fp32, 0, op.width);
  for (std::int64_t i = 0; i < op.width; i += kLanes)
    all.store(i, hn::MulAdd(first.load(i), second.load(i), all.load(i)));
}

void short_conv_rows(const ShortConv op, std::int64_t begin, std::int64_t end) {
  std::vector<float> sums(op.width);
  for (std::int64_t row = begin; row < end; ++row) {
    std::ranges::fill(sums, 0.0F);
    for (std::int64_t lag = 0; lag < op.taps && op.source(row, lag) >= 0; ++lag)
      add_products(op, op.x, op.source(row, lag), op.weight, op.taps - 1 - lag, sums.data());
    convert(sums.data(), DType::fp32, element_at(op.y, op.dtype, row * op.width), op.dtype,
            op.width);
  }
}

void short_conv_partial(const ShortConv op, std::int64_t begin, std::int64_t end, float* partial) {
  std::fill_n(partial, op.taps * op.width, 0.0F);
  for (std::int64_t row = begin; row < end; ++row) {
    for (std::int64_t lag = 0; lag < op.taps && op.source(row, lag) >= 0; ++lag)
      add_products(op, op.x, row - lag, op.y, row, partial + (op.taps - 1 - lag) * op.width);
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(short_conv_rows);
HWY_EXPORT(short_conv_partial);

void ShortConv::cpu() const {
  parallel_for(tokens, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(short_conv_rows)(*this, begin, end);
  });
}

void ShortConvGradient::cpu() const {
  const std::int64_t rows = rows_per_partial_sum(op.tokens, op.width);
  const std::int64_t size = op.taps * op.width;
  parallel_for(op.tokens, rows, [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(short_conv_partial)(op, begin, end, partials + begin / rows * size);
  });
  add_partial_sums(partials, ceil_div(op.tokens, rows), size, dweight, size);
}

}  // namespace rondo
#endif
