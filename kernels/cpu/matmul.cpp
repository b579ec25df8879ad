// Each task makes one tile of c, in passes over k. A pass widens its part of b into panels that
// stay in L2, then runs strips of a, which stay in L1, across them. The sums gather in an fp32
// tile, and are rounded into c once.

#include "rondo/kernels/matmul.h"

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kMaxPassDepth = 256;
constexpr std::int64_t kPassStride = kMaxPassDepth + kRowPadding;
// Of a, widened at a time. Transposed, they are whole cache lines.
constexpr std::int64_t kBandRows = 96;
constexpr std::int64_t kBandStride = round_up(kBandRows, kPanelColumns) + kRowPadding;
constexpr std::int64_t kBandElements =
    std::max(kBandRows * kPassStride, kMaxPassDepth* kBandStride);

// The part [row, row + rows) x [column, column + columns) of a factor, as it is stored.
Submatrix<const void> stored_part(const MatrixOperand& factor, DType dtype, std::int64_t row,
                                  std::int64_t rows, std::int64_t column, std::int64_t columns) {
  if (factor.transposed) {
    std::swap(row, column);
    std::swap(rows, columns);
  }
  return {factor.data, dtype, row * factor.stride + column, factor.stride, rows, columns};
}

void transpose_into_panels(const Submatrix<const void>& from, float* staging, float* panels) {
  const std::int64_t depth = from.columns;
  for (std::int64_t column = 0; column < from.rows; column += kPanelColumns) {
    const Submatrix<const void> part = from.row_range(column, kPanelColumns);
    float* panel = panels + column * depth;
    if (part.rows < kPanelColumns) std::fill_n(panel, depth * kPanelColumns, 0.0F);
    widen(part, staging, kPassStride);
    transpose(staging, kPassStride, part.rows, depth, panel, kPanelColumns);
  }
}

}  // namespace

void multiply_tile(const Matmul& op) {
  const std::int64_t pass_depth = round_up(ceil_div(op.k, ceil_div(op.k, kMaxPassDepth)), 16);
  const std::int64_t padded_columns = round_up(op.n, kPanelColumns);
  const std::int64_t sums_stride = padded_columns + kRowPadding;
  const Scratch scratch(kBandElements + pass_depth * padded_columns + op.m * sums_stride);
  float* band = scratch.data();
  float* panels = band + kBandElements;
  float* sums = panels + pass_depth * padded_columns;
  const Submatrix<void> c{op.c, op.c_dtype, 0, op.c_stride, op.m, op.n};

  for (std::int64_t k = 0; k < op.k; k += pass_depth) {
    const std::int64_t depth = std::min(pass_depth, op.k - k);
    const Submatrix<const void> b = stored_part(op.b, op.dtype, k, depth, 0, op.n);
    if (op.b.transposed) {
      transpose_into_panels(b, band, panels);
    } else {
      widen(b, panels, kPanelColumns, depth * kPanelColumns);
    }
    for (std::int64_t row = 0; row < op.m; row += kBandRows) {
      const std::int64_t rows = std::min(kBandRows, op.m - row);
      widen(stored_part(op.a, op.dtype, row, rows, k, depth), band,
            op.a.transposed ? kBandStride : kPassStride);
      multiply({.rows = rows,
                .columns = op.n,
                .depth = depth,
                .a = band,
                .a_row_stride = op.a.transposed ? 1 : kPassStride,
                .a_column_stride = op.a.transposed ? kBandStride : 1,
                .b = panels,
                .b_stride = kPanelColumns,
                .c = sums + row * sums_stride,
                .c_stride = sums_stride,
                .accumulate = k > 0,
                .b_panel_stride = depth * kPanelColumns});
      if (k + depth == op.k)
        narrow(sums + row * sums_stride, sums_stride, c.row_range(row, rows), op.accumulate);
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {
namespace {

HWY_EXPORT(multiply_tile);

constexpr std::int64_t kMaxTileRows = 768;
constexpr std::int64_t kMaxTileColumns = 256;
// Below this, widening b for each tile would cost more than the threads gain.
constexpr std::int64_t kMinTileRows = 192;
constexpr std::int64_t kWantedTiles = 32;

// The size of the fewest equal parts of `size` that are no larger than `most`.
std::int64_t even_part(std::int64_t size, std::int64_t most, std::int64_t multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

}  // namespace

void Matmul::cpu() const {
  const std::int64_t tile_columns = even_part(n, kMaxTileColumns, 64);
  const std::int64_t across = ceil_div(n, tile_columns);
  const std::int64_t tile_rows =
      even_part(m, std::clamp(ceil_div(m * across, kWantedTiles), kMinTileRows, kMaxTileRows), 6);
  parallel_for(ceil_div(m, tile_rows) * across, 1, [&](std::int64_t index, std::int64_t) {
    const std::int64_t row = index / across * tile_rows;
    const std::int64_t column = index % across * tile_columns;
    Matmul tile = *this;
    tile.m = std::min(tile_rows, m - row);
    tile.n = std::min(tile_columns, n - column);
    tile.a.data = element_at(a.data, dtype, a.transposed ? row : row * a.stride);
    tile.b.data = element_at(b.data, dtype, b.transposed ? column * b.stride : column);
    tile.c = element_at(c, c_dtype, row * c_stride + column);
    HWY_DYNAMIC_DISPATCH(multiply_tile)(tile);
  });
}

}  // namespace rondo
#endif
