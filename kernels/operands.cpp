#include "rondo/kernels/operands.h"

#include <algorithm>

namespace rondo {

void check_floats(std::string_view op, const Tensor& first,
                  std::initializer_list<const Tensor*> others) {
  RONDO_CHECK(first.defined() && first.rank() > 0, "{}: expected a tensor with a dimension", op);
  check_elements(op, first, others);
}

void check_elements(std::string_view op, const Tensor& first,
                    std::initializer_list<const Tensor*> others) {
  RONDO_CHECK(first.defined(), "{}: the tensor is missing", op);
  RONDO_CHECK(is_compute_dtype(first.dtype()), "{}: expected fp32, bf16 or fp16, found {}", op,
              to_string(first.dtype()));
  for (const Tensor* other : others) {
    RONDO_CHECK(!other->defined() || other->dtype() == first.dtype(),
                "{}: the dtypes {} and {} differ. Convert one with to_dtype.", op,
                to_string(first.dtype()), to_string(other->dtype()));
  }
  check_resident(op, {&first});
  check_resident(op, others);
}

void check_indices(std::string_view op, std::string_view name, const Tensor& tensor) {
  RONDO_CHECK(tensor.defined(), "{}: {} must be an int32 tensor, but is missing", op, name);
  RONDO_CHECK(tensor.dtype() == DType::int32,
              "{}: {} must be an int32 tensor, not {}. Convert it with to_dtype.", op, name,
              to_string(tensor.dtype()));
  check_resident(op, {&tensor});
}

void check_shape(std::string_view op, std::string_view name, const Tensor& tensor,
                 const Shape& expected) {
  RONDO_CHECK(tensor.defined(), "{}: {} is missing", op, name);
  RONDO_CHECK(tensor.shape() == expected, "{}: {} has the shape {}, expected {}", op, name,
              to_string(tensor.shape()), to_string(expected));
}

void check_present(std::string_view op, const Tensor& tensor) {
  RONDO_CHECK(tensor.defined(), "{}: a tensor is missing", op);
  check_resident(op, {&tensor});
}

int checked_dimension(std::string_view op, const Shape& shape, int dimension) {
  const int rank = std::max(static_cast<int>(shape.size()), 1);
  RONDO_CHECK(dimension >= -rank && dimension < rank, "{}: the shape {} has no dimension {}", op,
              to_string(shape), dimension);
  return dimension < 0 ? dimension + rank : dimension;
}

std::vector<bool> checked_dimensions(std::string_view op, const Shape& shape, const Dims& dims) {
  std::vector<bool> is_listed(std::max<std::size_t>(shape.size(), 1), dims.list.empty());
  for (const int given : dims.list) {
    const int dimension = checked_dimension(op, shape, given);
    RONDO_CHECK(!is_listed[dimension], "{}: dimension {} of {} is named twice", op, dimension,
                to_string(shape));
    is_listed[dimension] = true;
  }
  is_listed.resize(shape.size());
  return is_listed;
}

Along::Along(const Shape& shape, int first, int last) {
  for (int i = 0; i < std::ssize(shape); ++i)
    (i < first ? outer : i > last ? inner : length) *= shape[i];
}

std::int64_t rows_of(const Tensor& tensor) { return numel(with_width(tensor, 1)); }

Shape with_width(const Tensor& tensor, std::int64_t width) {
  Shape shape = tensor.shape();
  shape.back() = width;
  return shape;
}

}  // namespace rondo
