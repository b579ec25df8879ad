// Each task makes one tile of c, in passes over k. A pass widens its part of b into panels that
// stay in L2, then runs strips of a, which stay in L1, across them. The sums gather in an fp32
// tile, and are rounded into c once. A deep product with a small c, such as the gradient of a
// head's input, has too few tiles for the threads, and is first cut into slices along k.

#include "rondo/kernels/matmul.h"

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"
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
// Of a factor that must be transposed, widened at a time.
constexpr std::int64_t kStagedRows = std::max<std::int64_t>(kPanelColumns, 16);
constexpr std::int64_t kStagingStride =
    round_up(std::max(kMaxPassDepth, kBandRows), kPanelColumns) + kRowPadding;

// The part [row, row + rows) x [column, column + columns) of a factor, as it is stored.
Submatrix<const void> stored_part(const MatrixOperand& factor, DType dtype, std::int64_t row,
                                  std::int64_t rows, std::int64_t column, std::int64_t columns) {
  if (factor.transposed) {
    std::swap(row, column);
    std::swap(rows, columns);
  }
  return {factor.data, dtype, row * factor.stride + column, factor.stride, rows, columns};
}

void widen_transposed(const Submatrix<const void>& from, float* staging, float* to,
                      std::int64_t stride) {
  for (std::int64_t row = 0; row < from.rows; row += kStagedRows) {
    const Submatrix<const void> part = from.row_range(row, kStagedRows);
    widen(part, staging, kStagingStride);
    transpose(staging, kStagingStride, part.rows, part.columns, to + row, stride);
  }
}

// Into rows that are kPassStride apart.
void pack_a(const Submatrix<const void>& a, bool transposed, float* staging, float* band) {
  transposed ? widen_transposed(a, staging, band, kPassStride) : widen(a, band, kPassStride);
}

// Into panels that are each contiguous.
void pack_b(const Submatrix<const void>& b, bool transposed, float* staging, float* panels) {
  if (!transposed) return widen(b, panels, kPanelColumns, b.rows * kPanelColumns);
  for (std::int64_t column = 0; column < b.rows; column += kPanelColumns) {
    const Submatrix<const void> part = b.row_range(column, kPanelColumns);
    float* panel = panels + column * b.columns;
    if (part.rows < kPanelColumns) std::fill_n(panel, b.columns * kPanelColumns, 0.0F);
    widen_transposed(part, staging, panel, kPanelColumns);
  }
}

}  // namespace

void multiply_tile(const Matmul& op) {
  const std::int64_t pass_depth = round_up(ceil_div(op.k, ceil_div(op.k, kMaxPassDepth)), 16);
  const std::int64_t padded_columns = round_up(op.n, std::max<std::int64_t>(kPanelColumns, 16));
  const std::int64_t sums_stride = padded_columns + kRowPadding;
  Scratch scratch(kStagedRows * kStagingStride + kBandRows * kPassStride +
                  pass_depth * padded_columns + op.m * sums_stride);
  float* staging = scratch.take(kStagedRows * kStagingStride);
  float* band = scratch.take(kBandRows * kPassStride);
  float* panels = scratch.take(pass_depth * padded_columns);
  float* sums = scratch.take(op.m * sums_stride);
  const Submatrix<void> c{op.c, op.c_dtype, 0, op.c_stride, op.m, op.n};

  for (std::int64_t k = 0; k < op.k; k += pass_depth) {
    const std::int64_t depth = std::min(pass_depth, op.k - k);
    pack_b(stored_part(op.b, op.dtype, k, depth, 0, op.n), op.b.transposed, staging, panels);
    for (std::int64_t row = 0; row < op.m; row += kBandRows) {
      const std::int64_t rows = std::min(kBandRows, op.m - row);
      pack_a(stored_part(op.a, op.dtype, row, rows, k, depth), op.a.transposed, staging, band);
      multiply({.rows = rows,
                .columns = op.n,
                .depth = depth,
                .a = band,
                .a_row_stride = kPassStride,
                .a_column_stride = 1,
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

// Adds up one row of the slices' products, in the first one's place, and rounds it into c.
void add_slices(const Matmul& op, std::int64_t slices, std::int64_t row) {
  const OutputRow sums(op.workspace, DType::fp32, row * op.n, op.n);
  const OutputRow c(op.c, op.c_dtype, row * op.c_stride, op.n);
  for (std::int64_t slice = 1; slice < slices; ++slice) {
    const InputRow terms(op.workspace, DType::fp32, (slice * op.m + row) * op.n, op.n);
    for (std::int64_t i = 0; i < op.n; i += kLanes) sums.store(i, sums.load(i) + terms.load(i));
  }
  for (std::int64_t i = 0; i < op.n; i += kLanes)
    c.store(i, op.accumulate ? sums.load(i) + c.load(i) : sums.load(i));
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {
namespace {

HWY_EXPORT(multiply_tile);
HWY_EXPORT(add_slices);

constexpr std::int64_t kMaxTileRows = 768;
constexpr std::int64_t kMaxTileColumns = 256;
// Below this, widening b for each tile would cost more than the threads gain.
constexpr std::int64_t kMinTileRows = 192;
constexpr std::int64_t kMinSliceDepth = 2048;
constexpr std::int64_t kWantedTasks = 32;

// The size of the fewest equal parts of `size` that are no larger than `most`.
std::int64_t even_part(std::int64_t size, std::int64_t most, std::int64_t multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

// Each slice's product takes room in the workspace, whose size depends on the shape alone.
std::int64_t count_slices(const Matmul& op) {
  const std::int64_t tiles = ceil_div(op.m, kMaxTileRows) * ceil_div(op.n, kMaxTileColumns);
  const auto room = static_cast<std::int64_t>(op.workspace_bytes / sizeof(float)) / (op.m * op.n);
  return std::max<std::int64_t>(
      1, std::min({ceil_div(kWantedTasks, tiles), op.k / kMinSliceDepth, room}));
}

const void* element_of(const MatrixOperand& factor, DType dtype, std::int64_t row,
                       std::int64_t column) {
  return element_at(
      factor.data, dtype,
      factor.transposed ? column * factor.stride + row : row * factor.stride + column);
}

}  // namespace

void Matmul::cpu() const {
  const std::int64_t depth = round_up(ceil_div(k, count_slices(*this)), 16);
  const std::int64_t slices = ceil_div(k, depth);
  const std::int64_t columns = even_part(n, kMaxTileColumns, 64);
  const std::int64_t across = ceil_div(n, columns);
  const std::int64_t rows = even_part(
      m, std::clamp(ceil_div(m * across * slices, kWantedTasks), kMinTileRows, kMaxTileRows), 6);
  const std::int64_t tiles = ceil_div(m, rows) * across;

  parallel_for(slices * tiles, 1, [&](std::int64_t task, std::int64_t) {
    const std::int64_t slice = task / tiles;
    const std::int64_t row = task % tiles / across * rows;
    const std::int64_t column = task % across * columns;
    Matmul tile = *this;
    tile.m = std::min(rows, m - row);
    tile.n = std::min(columns, n - column);
    tile.k = std::min(depth, k - slice * depth);
    tile.a.data = element_of(a, dtype, row, slice * depth);
    tile.b.data = element_of(b, dtype, slice * depth, column);
    if (slices > 1) {
      tile.c = element_at(workspace, DType::fp32, slice * m * n);
      tile.c_stride = n;
      tile.c_dtype = DType::fp32;
      tile.accumulate = false;
    }
    tile.c = element_at(tile.c, tile.c_dtype, row * tile.c_stride + column);
    HWY_DYNAMIC_DISPATCH(multiply_tile)(tile);
  });
  if (slices == 1) return;
  parallel_for(m, rows_per_piece(n), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      HWY_DYNAMIC_DISPATCH(add_slices)(*this, slices, row);
  });
}

}  // namespace rondo
#endif
