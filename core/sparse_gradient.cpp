#include "rondo/core/sparse_gradient.h"

#include <numeric>

#include "rondo/core/elementwise.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

double sum_of_squares(const std::vector<float>& values) {
  constexpr std::size_t kLanes = 8;  // independent sums, which the processor overlaps
  double lanes[kLanes] = {};
  std::size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane)
      lanes[lane] += double{values[i + lane]} * values[i + lane];
  }
  for (; i < values.size(); ++i) lanes[0] += double{values[i]} * values[i];
  double sum = 0;
  for (const double lane : lanes) sum += lane;
  return sum;
}

double add_row(const Tensor& gradient, std::int64_t offset, const std::vector<float>& row,
               std::vector<float>& scratch) {
  const DType dtype = gradient.dtype();
  void* stored = element_at(address_of(gradient), dtype, offset);
  scratch.resize(row.size());
  const auto stored_squares = [&] {
    convert(stored, dtype, scratch.data(), DType::fp32, std::ssize(row));
    return sum_of_squares(scratch);
  };
  const double before = stored_squares();
  Sum{.dtype = dtype, .a = stored, .b = row.data(), .out = stored, .count = std::ssize(row)}.cpu();
  return stored_squares() - before;
}

}  // namespace

void SparseGradient::add(std::int64_t offset, const void* values, DType dtype, std::int64_t width) {
  std::vector<float>& row = rows_[{offset, width}];
  row.resize(width);
  Sum{.a = row.data(), .b = values, .b_dtype = dtype, .out = row.data(), .count = width}.cpu();
}

double SparseGradient::add_to(const Tensor& gradient) const {
  constexpr std::int64_t kRowsPerPiece = 32;
  std::vector<std::pair<std::int64_t, const std::vector<float>*>> rows;
  bool overlap = false;  // rows of different widths can
  for (const auto& [place, row] : rows_) {
    overlap |= !rows.empty() && rows.back().first + std::ssize(*rows.back().second) > place.first;
    rows.emplace_back(place.first, &row);
  }
  std::vector<double> changes(rows.size());
  const auto count = std::ssize(rows);
  parallel_for(count, overlap ? count : kRowsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> scratch;
    for (std::int64_t i = begin; i < end; ++i)
      changes[i] = add_row(gradient, rows[i].first, *rows[i].second, scratch);
  });
  return std::accumulate(changes.begin(), changes.end(), 0.0);
}

}  // namespace rondo
