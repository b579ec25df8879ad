#include "rondo/kernels/embedding.h"

#include <cmath>

#include "rondo/core/elementwise.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

namespace rondo {
namespace {

bool in_range(std::int32_t id, std::int64_t rows) { return id >= 0 && id < rows; }

}  // namespace

void GatherRows::cpu() const {
  parallel_for(count, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      void* row = element_at(out, dtype, i * width);
      if (in_range(ids[i], table_rows)) {
        convert(element_at(table, dtype, ids[i] * width), dtype, row, dtype, width);
      } else {
        Fill{dtype, row, NAN, width}.cpu();
      }
    }
  });
}

void ScatterRows::cpu() const {
  parallel_for(count, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      if (!in_range(ids[i], table_rows)) continue;
      convert(element_at(rows, dtype, i * width), dtype, element_at(table, dtype, ids[i] * width),
              dtype, width);
    }
  });
}

// Ids repeat, so threads divide the columns.
void EmbeddingBackward::cpu() const {
  constexpr std::int64_t kColumnsPerPiece = 256;
  parallel_for(width, kColumnsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = 0; i < count; ++i) {
      if (!in_range(ids[i], table_rows) || ids[i] == padding_id) continue;
      float* sums = dtable + ids[i] * width + begin;
      const void* terms = element_at(dy, dtype, i * width + begin);
      Sum{DType::fp32, sums, terms, dtype, sums, end - begin}.cpu();
    }
  });
}

}  // namespace rondo
