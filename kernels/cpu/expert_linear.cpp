#include "rondo/kernels/expert_linear.h"

#include <algorithm>
#include <vector>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/matmul.h"

// The tiles of all the groups' products are one list of tasks, so small groups keep threads busy.

namespace rondo {
namespace {

struct GroupTile {
  std::int64_t group, row, rows, column, columns;
};

// Of each group's result, which has `m` rows, or with 0, as many as the group.
std::vector<GroupTile> tiles_of(const Groups& groups, std::int64_t m, std::int64_t n) {
  const std::int64_t columns = round_up(ceil_div(n, ceil_div(n, kMaxTileColumns)), 64);
  std::vector<GroupTile> tiles;
  for (std::int64_t group = 0; group < groups.count; ++group) {
    const std::int64_t size = groups.offsets[group + 1] - groups.offsets[group];
    if (size == 0) continue;
    const std::int64_t height = m > 0 ? m : size;
    const std::int64_t rows = round_up(ceil_div(height, ceil_div(height, kMaxTileRows)), 6);
    for (std::int64_t row = 0; row < height; row += rows) {
      for (std::int64_t column = 0; column < n; column += columns)
        tiles.push_back(
            {group, row, std::min(rows, height - row), column, std::min(columns, n - column)});
    }
  }
  return tiles;
}

void add_bias(const GroupedMatmul& op, const GroupTile& tile, void* c) {
  float bias[kMaxTileColumns];
  float sums[kMaxTileColumns] = {};
  convert(element_at(op.bias, op.dtype, tile.group * op.n + tile.column), op.dtype, bias,
          DType::fp32, tile.columns);
  for (std::int64_t row = 0; row < tile.rows; ++row, c = element_at(c, op.dtype, op.n)) {
    if (op.accumulate) {
      convert(c, op.dtype, sums, DType::fp32, tile.columns);
      for (std::int64_t i = 0; i < tile.columns; ++i) sums[i] += bias[i];
    }
    convert(op.accumulate ? sums : bias, DType::fp32, c, op.dtype, tile.columns);
  }
}

}  // namespace

void GroupedMatmul::cpu() const {
  const std::vector<GroupTile> tiles = tiles_of(groups, 0, n);
  parallel_for(std::ssize(tiles), 1, [&](std::int64_t index, std::int64_t) {
    const GroupTile& tile = tiles[index];
    const std::int64_t row = groups.offsets[tile.group] + tile.row;
    const std::int64_t in_b = tile.group * n * k + tile.column * (b_transposed ? k : 1);
    void* own = element_at(c, dtype, row * n + tile.column);
    if (bias != nullptr) add_bias(*this, tile, own);
    multiply_on_this_thread(
        {.dtype = dtype,
         .m = tile.rows,
         .n = tile.columns,
         .k = k,
         .a = {element_at(a, dtype, row * k), k},
         .b = {element_at(b, b_dtype, in_b), b_transposed ? k : n, b_transposed},
         .c = own,
         .c_stride = n,
         .c_dtype = dtype,
         .accumulate = accumulate || bias != nullptr,
         .b_dtype = b_dtype,
         .is_decoding = is_decoding});
  });
}

void GroupedGradient::cpu() const {
  const std::vector<GroupTile> tiles = tiles_of(groups, m, n);
  parallel_for(std::ssize(tiles), 1, [&](std::int64_t index, std::int64_t) {
    const GroupTile& tile = tiles[index];
    const std::int64_t first = groups.offsets[tile.group];
    multiply_on_this_thread({.dtype = dtype,
                             .m = tile.rows,
                             .n = tile.columns,
                             .k = groups.offsets[tile.group + 1] - first,
                             .a = {element_at(a, dtype, first * m + tile.row), m, true},
                             .b = {element_at(b, dtype, first * n + tile.column), n},
                             .c = c + (tile.group * m + tile.row) * n + tile.column,
                             .c_stride = n,
                             .c_dtype = DType::fp32,
                             .accumulate = true});
  });
}

void GroupedRowSums::cpu() const {
  const std::vector<GroupTile> tiles = tiles_of(groups, 1, width);
  parallel_for(std::ssize(tiles), 1, [&](std::int64_t index, std::int64_t) {
    const GroupTile& tile = tiles[index];
    float terms[kMaxTileColumns];
    float own[kMaxTileColumns] = {};
    for (std::int64_t row = groups.offsets[tile.group]; row < groups.offsets[tile.group + 1];
         ++row) {
      convert(element_at(rows, dtype, row * width + tile.column), dtype, terms, DType::fp32,
              tile.columns);
      for (std::int64_t i = 0; i < tile.columns; ++i) own[i] += terms[i];
    }
    for (std::int64_t i = 0; i < tile.columns; ++i)
      sums[tile.group * width + tile.column + i] += own[i];
  });
}

}  // namespace rondo
