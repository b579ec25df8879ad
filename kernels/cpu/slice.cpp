#include "rondo/kernels/slice.h"

#include <algorithm>
#include <cstring>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"
#include "rondo/kernels/select.h"

namespace rondo {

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
  constexpr std::int64_t kTile = 32;
  const std::int64_t across = ceil_div(columns, kTile);
  const std::int64_t tiles = ceil_div(rows, kTile) * across;
  with_word_type(dtype, [&]<class T>(T) {
    parallel_for(
        batch.rows * tiles, rows_per_piece(kTile * kTile),
        [&](std::int64_t begin, std::int64_t end) {
          const std::int64_t stride = from_stride;  // a store of T could alias the member
          for (std::int64_t tile = begin; tile < end; ++tile) {
            const Walk::Offsets offsets = batch.offsets(tile / tiles);
            const std::int64_t top = tile % tiles / across * kTile;
            const std::int64_t left = tile % across * kTile;
            const std::int64_t height = std::min(kTile, rows - top);
            for (std::int64_t column = left; column < std::min(left + kTile, columns); ++column) {
              const T* source = static_cast<const T*>(from) + offsets[0] + top * stride + column;
              T* target = static_cast<T*>(to) + offsets[1] + column * to_stride + top;
              for (std::int64_t row = 0; row < height; ++row) target[row] = source[row * stride];
            }
          }
        });
  });
}

void GatherElements::cpu() const {
  with_word_type(dtype, [&]<class T>(T) {
    parallel_for(picks.outer * picks.count, rows_per_piece(picks.inner),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t row = begin; row < end; ++row) {
                     const std::int64_t i = row / picks.count;
                     for (std::int64_t k = 0; k < picks.inner; ++k) {
                       const std::int64_t place = picks.place(i, row - i * picks.count, k);
                       static_cast<T*>(y)[row * picks.inner + k] =
                           place < 0 ? ~T{} : static_cast<const T*>(x)[place];
                     }
                   }
                 });
  });
}

void GatherBackward::cpu() const {
  parallel_for(picks.outer * picks.inner, rows_per_piece(picks.count),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t line = begin; line < end; ++line) add_line(line);
               });
}

}  // namespace rondo
