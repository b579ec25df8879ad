#include "rondo/core/sparse_gradient.h"

#include "rondo/core/elementwise.h"
#include "rondo/core/numeric.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

double sum_of_squares(const std::vector<float>& values) {
  constexpr std::size_t kLanes = 8;  // independent sums, which the processor overlaps
  double lanes[kLanes] = {};
  for (std::size_t i = 0; i < values.size(); ++i) {
    lanes[i % kLanes] += static_cast<double>(values[i]) * values[i];
  }
  double sum = 0;
  for (const double lane : lanes) sum += lane;
  return sum;
}

}  // namespace

void SparseGradient::add(std::int64_t offset, const void* values, DType dtype, std::int64_t width) {
  std::vector<float>& row = rows_[{offset, width}];
  row.resize(width);
  Sum{.a = row.data(), .b = values, .b_dtype = dtype, .out = row.data(), .count = width}.cpu();
}

double SparseGradient::add_to(const Tensor& gradient) const {
  const DType dtype = gradient.dtype();
  double change = 0;
  std::vector<float> values;
  for (const auto& [place, row] : rows_) {
    const auto [offset, width] = place;
    void* stored = element_at(address_of(gradient), dtype, offset);
    values.resize(width);
    convert(stored, dtype, values.data(), DType::fp32, width);
    change -= sum_of_squares(values);
    Sum{.dtype = dtype, .a = stored, .b = row.data(), .out = stored, .count = width}.cpu();
    convert(stored, dtype, values.data(), DType::fp32, width);
    change += sum_of_squares(values);
  }
  return change;
}

}  // namespace rondo
