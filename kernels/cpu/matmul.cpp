// Each task makes one tile of c, in passes over k. A pass widens its part of b into panels that
// stay in L2, then runs strips of a, which stay in L1, across them. While a strip runs, a piece of
// what comes next is prefetched, and is packed right after it: rows a power of two apart share a
// few cache sets, and would not stay for longer. The sums gather in fp32, in c itself or in a tile
// that is rounded into c once. A deep product with a small c, such as the gradient of a head's
// input, has too few tiles for the threads, and is first cut into slices along k.

#include "rondo/kernels/matmul.h"

#include <algorithm>
#include <atomic>
#include <cstring>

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
// Of a transposed a, packed at a time: whole cache lines. Otherwise a band is one strip.
constexpr std::int64_t kBandRows = 48;
constexpr std::int64_t kBandSize = kBandRows * kPassStride;
// Where part of a transposed b is widened, before it is put in order.
constexpr std::int64_t kStagingSize = std::max<std::int64_t>(kPanelColumns, 16) * kPassStride;

// The part [row, row + rows) x [column, column + columns) of a factor, as it is stored.
Submatrix<const void> stored_part(const MatrixOperand& factor, DType dtype, std::int64_t row,
                                  std::int64_t rows, std::int64_t column, std::int64_t columns) {
  if (factor.transposed) {
    std::swap(row, column);
    std::swap(rows, columns);
  }
  return {factor.data, dtype, row * factor.stride + column, factor.stride, rows, columns};
}

// Asks for a matrix in so many shares of its rows, so that they arrive while other work goes on.
class Prefetcher {
 public:
  HWY_INLINE Prefetcher(const Submatrix<const void>& part, int shares)
      : size_(part.dtype == DType::fp32 ? 4 : 2),
        row_(reinterpret_cast<std::uintptr_t>(part.data) + part.first * size_),
        row_bytes_(part.columns * size_),
        stride_(part.stride * size_),
        rows_left_(std::max(0, static_cast<int>(part.rows))),
        share_((rows_left_ + shares - 1) / shares) {}

  HWY_INLINE bool is_done() const { return rows_left_ <= 0; }

  HWY_INLINE void advance() {
    for (int rows = std::min(share_, rows_left_); rows > 0; --rows, row_ += stride_) {
#pragma GCC unroll 4
      for (auto line = row_ & -kLineBytes; line < row_ + row_bytes_; line += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(*-int-to-ptr)
    }
    rows_left_ -= share_;
  }

 private:
  std::int64_t size_;
  std::uintptr_t row_;
  std::int64_t row_bytes_, stride_;
  int rows_left_, share_;
};

void pack_a(const Submatrix<const void>& a, float* strip) {
  const std::int64_t plain = a.dtype == DType::fp32 ? a.columns & -kLanes : 0;
  for (std::int64_t index = 0; index < a.rows; ++index, strip += kPassStride) {
    const float* floats = static_cast<const float*>(a.data) + a.first + index * a.stride;
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < plain; i += kLanes) store(strip + i, load(floats + i));
    const InputRow row = a.row(index);
    for (std::int64_t i = plain; i < a.columns; i += kLanes) store(strip + i, row.load(i));
  }
}

// Into strips that each hold their rows' elements side by side. A copy that is wider than a strip
// is overwritten by the next.
void pack_transposed_a(const Submatrix<const void>& a, float* band) {
  float widened[kBandRows] = {};
  for (std::int64_t index = 0; index < a.rows; ++index, band += kStripRows) {
    const float* from = widened;
    if (a.dtype == DType::fp32 && a.columns == kBandRows) {
      from = static_cast<const float*>(a.data) + a.first + index * a.stride;
    } else {
      const InputRow row = a.row(index);
      for (std::int64_t i = 0; i < a.columns; i += kLanes) store(widened + i, row.load(i));
    }
    constexpr std::int64_t kLast = kBandRows - kStripRows;
    const hn::CappedTag<float, 8> eight;
#pragma GCC unroll 8
    for (std::int64_t column = 0; column < kLast; column += kStripRows) {
      for (std::size_t i = 0; i < kStripRows; i += hn::Lanes(eight))
        hn::StoreU(hn::LoadU(eight, from + column + i), eight, band + column * kPassStride + i);
    }
    std::memcpy(band + kLast * kPassStride, from + kLast, kStripRows * sizeof(float));
  }
}

// Into panels that are each contiguous.
void pack_b(const Submatrix<const void>& b, bool transposed, float* staging, float* panels,
            std::int64_t panel_stride) {
  if (!transposed) return widen(b, panels, kPanelColumns, panel_stride);

  for (std::int64_t column = 0; column < b.rows; column += kPanelColumns) {
    const Submatrix<const void> part = b.row_range(column, kPanelColumns);
    float* panel = panels + column / kPanelColumns * panel_stride;
    if (part.rows < kPanelColumns) std::fill_n(panel, b.columns * kPanelColumns, 0.0F);
    widen(part, staging, kPassStride);
    transpose(staging, kPassStride, part.rows, part.columns, panel, kPanelColumns);
  }
}

// The strides are constants here, which leaves the innermost loop nothing but its arithmetic.
template <bool kTransposed>
HWY_NOINLINE void multiply_strip(TileProduct strip, const Submatrix<const void>& next_of_a,
                                 const Submatrix<const void>& next_of_b) {
  strip.a_row_stride = kTransposed ? 1 : kPassStride;
  strip.a_column_stride = kTransposed ? kStripRows : 1;
  strip.b_stride = kPanelColumns;
  if (strip.rows < kStripRows) return multiply(strip);

  const auto panels = static_cast<int>(ceil_div(strip.columns, kPanelColumns));
  Prefetcher a(next_of_a, panels);
  Prefetcher b(next_of_b, panels);
  for (int panel = 0; panel < panels; ++panel) {
    float* c = strip.c + panel * kPanelColumns;
    for (int row = 0; row < kStripRows; ++row) {
      for (std::int64_t i = 0; i < kPanelColumns; i += kLineBytes / 4)
        __builtin_prefetch(c + row * strip.c_stride + i, 1);
    }
    if (kTransposed || a.is_done()) b.advance();  // a row of a is a burst enough
    a.advance();
    multiply_panel<kStripRows>(strip, strip.a, strip.b + panel * strip.b_panel_stride, c);
  }
}

}  // namespace

void multiply_tile(const Matmul& op) {
  const std::int64_t pass_depth = round_up(ceil_div(op.k, ceil_div(op.k, kMaxPassDepth)), 16);
  const std::int64_t padded_columns = round_up(op.n, std::max<std::int64_t>(kPanelColumns, 16));
  const std::int64_t panel_stride = pass_depth * kPanelColumns + kRowPadding;
  const std::int64_t panels_size = padded_columns / kPanelColumns * panel_stride;
  const bool in_place = op.c_dtype == DType::fp32 && op.n % kPanelColumns == 0;
  const std::int64_t sums_stride = in_place ? op.c_stride : padded_columns + kRowPadding;
  const std::int64_t sums_size = in_place ? 0 : op.m * sums_stride;
  Scratch scratch(kStagingSize + 2 * kBandSize + panels_size + sums_size);
  float* staging = scratch.take(kStagingSize);
  float* band = scratch.take(kBandSize);
  float* next_band = op.a.transposed ? scratch.take(kBandSize) : band;
  float* panels = scratch.take(panels_size);
  float* sums = in_place ? static_cast<float*>(op.c) : scratch.take(sums_size);
  const Submatrix<void> c{op.c, op.c_dtype, 0, op.c_stride, op.m, op.n};
  const std::int64_t band_rows = op.a.transposed ? kBandRows : kStripRows;
  const auto band_of_a = [&](std::int64_t row, std::int64_t k) {
    if (k >= op.k) return stored_part(op.a, op.dtype, 0, 0, 0, 0);
    return stored_part(op.a, op.dtype, row, std::min(band_rows, op.m - row), k,
                       std::min(pass_depth, op.k - k));
  };
  const auto pass_of_b = [&](std::int64_t k) {
    if (k >= op.k) return stored_part(op.b, op.b_dtype, 0, 0, 0, 0);
    return stored_part(op.b, op.b_dtype, k, std::min(pass_depth, op.k - k), 0, op.n);
  };

  (op.a.transposed ? pack_transposed_a : pack_a)(band_of_a(0, 0), band);
  for (std::int64_t k = 0; k < op.k; k += pass_depth) {
    const std::int64_t depth = std::min(pass_depth, op.k - k);
    pack_b(pass_of_b(k), op.b.transposed, staging, panels, panel_stride);
    // The last strips fetch the next pass's b, the very last its first rows.
    const Submatrix<const void> next_b = pass_of_b(k + pass_depth);
    const std::int64_t b_share =
        std::max<std::int64_t>(4, ceil_div(next_b.rows, ceil_div(op.m, kStripRows)));
    for (std::int64_t first = 0; first < op.m; first += band_rows) {
      const std::int64_t end = std::min(first + band_rows, op.m);
      const auto next_a = end < op.m ? band_of_a(end, k) : band_of_a(0, k + pass_depth);
      const std::int64_t a_share = ceil_div(next_a.rows, ceil_div(end - first, kStripRows));
      for (std::int64_t row = first, done = 0; row < end; row += kStripRows, done += a_share) {
        const TileProduct strip{.rows = std::min<std::int64_t>(kStripRows, end - row),
                                .columns = op.n,
                                .depth = depth,
                                .a = band + (row - first) * kPassStride,
                                .b = panels,
                                .c = sums + row * sums_stride,
                                .c_stride = sums_stride,
                                .accumulate = k > 0 || (in_place && op.accumulate),
                                .b_panel_stride = panel_stride};
        const auto of_a = next_a.row_range(done, a_share);
        const auto of_b = next_b.row_range((op.m - 1 - row) / kStripRows * b_share, b_share);
        if (op.a.transposed) {
          multiply_strip<true>(strip, of_a, of_b);
          pack_transposed_a(of_a, next_band + done * kStripRows);
        } else {
          multiply_strip<false>(strip, of_a, of_b);
          pack_a(of_a, next_band);
        }
        if (!in_place && k + depth == op.k)
          narrow(strip.c, sums_stride, c.row_range(row, kStripRows), op.accumulate);
      }
      std::swap(band, next_band);
    }
  }
}

// For a few rows, packing b would cost more than the arithmetic. This reads it once, as it lies.
void multiply_by_dots(const Matmul& op) {
  constexpr std::int64_t kColumnsAtOnce = 4;
  Scratch scratch(op.m * op.n);
  float* sums = scratch.take(op.m * op.n);
  for (std::int64_t column = 0; column < op.n; column += kColumnsAtOnce) {
    const auto own = [&](int i) { return std::min(column + i, op.n - 1); };
    const auto of_b = [&](int i) {
      return InputRow(op.b.data, op.b_dtype, own(i) * op.b.stride, op.k);
    };
    const InputRow b[] = {of_b(0), of_b(1), of_b(2), of_b(3)};
    for (std::int64_t row = 0; row < op.m; ++row) {
      const InputRow a(op.a.data, op.dtype, row * op.a.stride, op.k);
      Floats dots[] = {splat(0), splat(0), splat(0), splat(0)};
      for (std::int64_t k = 0; k < op.k; k += kLanes) {
        const Floats left = a.load(k);
#pragma GCC unroll 4
        for (int i = 0; i < kColumnsAtOnce; ++i) dots[i] = hn::MulAdd(left, b[i].load(k), dots[i]);
      }
      for (int i = 0; i < kColumnsAtOnce; ++i) sums[row * op.n + own(i)] = sum_of(dots[i]);
    }
  }
  for (std::int64_t row = 0; row < op.m; ++row) {
    const InputRow own(sums, DType::fp32, row * op.n, op.n);
    const OutputRow c(op.c, op.c_dtype, row * op.c_stride, op.n);
    for (std::int64_t i = 0; i < op.n; i += kLanes)
      c.store(i, op.accumulate ? own.load(i) + c.load(i) : own.load(i));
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
HWY_EXPORT(multiply_by_dots);
HWY_EXPORT(add_slices);

// Below this, widening b for each piece of a tile would cost more than the threads gain.
constexpr std::int64_t kMinPieceRows = 256;
constexpr std::int64_t kMinSliceDepth = 2048;
constexpr std::int64_t kWantedTasks = 32;
constexpr std::int64_t kMostRowsForDots = 8;

// The size of the fewest equal parts of `size` that are no larger than `most`.
std::int64_t even_part(std::int64_t size, std::int64_t most, std::int64_t multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

// Each slice's product takes room in the workspace, whose size depends on the shape alone.
std::int64_t count_slices(const Matmul& op) {
  if (op.batch > 1) return 1;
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

void multiply_on_this_thread(const Matmul& tile) {
  if (tile.is_decoding && tile.m <= kMostRowsForDots && !tile.a.transposed && tile.b.transposed) {
    HWY_DYNAMIC_DISPATCH(multiply_by_dots)(tile);
  } else {
    HWY_DYNAMIC_DISPATCH(multiply_tile)(tile);
  }
}

void Matmul::cpu() const {
  const std::int64_t depth = round_up(ceil_div(k, count_slices(*this)), 16);
  const std::int64_t slices = ceil_div(k, depth);
  const std::int64_t columns = even_part(n, kMaxTileColumns, 64);
  const std::int64_t across = ceil_div(n, columns);
  const std::int64_t rows = even_part(m, kMaxTileRows, 6);
  const std::int64_t tiles = ceil_div(m, rows) * across;
  const std::int64_t count = batch * slices * tiles;
  // Tall tiles are the quickest. The last one for each thread goes in pieces, so that all threads
  // end together. No sum's order depends on that.
  const std::int64_t whole = std::max<std::int64_t>(0, count - parallel_threads());
  const std::int64_t pieces = std::max<std::int64_t>(1, rows / kMinPieceRows);
  const std::int64_t piece_rows = round_up(ceil_div(rows, pieces), 6);

  std::atomic<std::int64_t> next_task = 0;  // in order, which `parallel_for` does not keep
  parallel_for(whole + (count - whole) * pieces, 1, [&](std::int64_t, std::int64_t) {
    const std::int64_t task = next_task++;
    const bool is_piece = task >= whole;
    const std::int64_t index = is_piece ? whole + (task - whole) / pieces : task;
    const std::int64_t product = index / tiles / slices;
    const std::int64_t slice = index / tiles % slices;
    const std::int64_t top = index % tiles / across * rows;
    const std::int64_t row = top + (is_piece ? (task - whole) % pieces * piece_rows : 0);
    const std::int64_t column = index % across * columns;
    Matmul tile = *this;
    tile.m = std::min({row + (is_piece ? piece_rows : rows), top + rows, m}) - row;
    if (tile.m <= 0) return;
    tile.n = std::min(columns, n - column);
    tile.k = std::min(depth, k - slice * depth);
    tile.a.data = element_at(element_of(a, dtype, row, slice * depth), dtype, product * m * k);
    tile.b.data =
        element_at(element_of(b, b_dtype, slice * depth, column), b_dtype, product * k * n);
    if (slices > 1) {
      tile.c = element_at(workspace, DType::fp32, slice * m * n);
      tile.c_stride = n;
      tile.c_dtype = DType::fp32;
      tile.accumulate = false;
    }
    tile.c = element_at(tile.c, tile.c_dtype, (product * m + row) * tile.c_stride + column);
    multiply_on_this_thread(tile);
  });
  if (slices == 1) return;
  parallel_for(m, rows_per_piece(n), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      HWY_DYNAMIC_DISPATCH(add_slices)(*this, slices, row);
  });
}

}  // namespace rondo
#endif
