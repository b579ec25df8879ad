#include "rondo/kernels/slice.h"

#include <algorithm>
#include <cstring>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"
#include "rondo/kernels/select.h"

namespace rondo {
namespace {

constexpr std::int64_t kTile = 32;

// Through a copy, since a column of a wide matrix falls into a few cache sets.
template <class T>
void transpose_tile(const TransposeMatrices& op, std::int64_t matrix, std::int64_t top,
                    std::int64_t left) {
  const Walk::Offsets offsets = op.batch.offsets(matrix);
  const std::int64_t height = std::min(kTile, op.rows - top);
  const std::int64_t width = std::min(kTile, op.columns - left);
  const T* from = static_cast<const T*>(op.from) + offsets[0] + top * op.from_stride + left;
  T* to = static_cast<T*>(op.to) + offsets[1] + left * op.to_stride + top;
  T tile[kTile][kTile];
  for (std::int64_t row = 0; row < height; ++row, from += op.from_stride) {
    for (std::int64_t column = 0; column < width; ++column) tile[column][row] = from[column];
  }
  for (std::int64_t column = 0; column < width; ++column, to += op.to_stride)
    std::copy_n(tile[column], height, to);
}

template <class T>
void gather_row(const GatherElements op, std::int64_t row) {
  const Picks& picks = op.picks;
  const std::int64_t i = row / picks.count;
  const std::int64_t j = row - i * picks.count;
  const T* x = static_cast<const T*>(op.x);
  T* y = static_cast<T*>(op.y) + row * picks.inner;
  if (picks.is_list && picks.place(i, j, 0) >= 0) {
    std::copy_n(x + picks.place(i, j, 0), picks.inner, y);
    return;
  }
  for (std::int64_t k = 0; k < picks.inner; ++k) {
    const std::int64_t place = picks.place(i, j, k);
    y[k] = place < 0 ? ~T{} : x[place];
  }
}

}  // namespace

void CopyRows::cpu() const {
  constexpr std::int64_t kBytesPerPiece = 1 << 18;
  parallel_for(rows * width, kBytesPerPiece, [&](std::int64_t begin, std::int64_t end) {
    std::int64_t column = begin % width;
    for (std::int64_t row = begin / width; begin < end; ++row, column = 0) {
      const std::int64_t size = std::min(width - column, end - begin);
      std::memcpy(to + row * to_stride + column, from + row * from_stride + column, size);
      begin += size;
    }
  });
}

void TransposeMatrices::cpu() const {
  const std::int64_t across = ceil_div(columns, kTile);
  const std::int64_t tiles = ceil_div(rows, kTile) * across;
  const auto transpose_tiles = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t tile = begin; tile < end; ++tile) {
      with_word_type(dtype, [&]<class T>(T) {
        transpose_tile<T>(*this, tile / tiles, tile % tiles / across * kTile,
                          tile % across * kTile);
      });
    }
  };
  parallel_for(batch.rows * tiles, rows_per_piece(kTile * kTile), transpose_tiles);
}

void CountElements::cpu() const {
  for (std::int64_t i = 0; i < count; ++i) out[i] = static_cast<std::int32_t>(first + i * step);
}

void GatherElements::cpu() const {
  const auto gather_rows = [&](std::int64_t begin, std::int64_t end) {
    with_word_type(dtype, [&]<class T>(T) {
      for (std::int64_t row = begin; row < end; ++row) gather_row<T>(*this, row);
    });
  };
  parallel_for(picks.outer * picks.count, rows_per_piece(picks.inner), gather_rows);
}

void GatherBackward::cpu() const {
  constexpr std::int64_t kLinesTogether = 256;
  const std::int64_t bands = ceil_div(picks.inner, kLinesTogether);
  const auto add_bands = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t band = begin; band < end; ++band) {
      const std::int64_t first = band % bands * kLinesTogether;
      add_lines(band / bands, first, std::min(first + kLinesTogether, picks.inner));
    }
  };
  parallel_for(picks.outer * bands,
               rows_per_piece(picks.count * std::min(picks.inner, kLinesTogether)), add_bands);
}

}  // namespace rondo
