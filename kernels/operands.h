#pragma once

#include <initializer_list>
#include <string_view>

#include "rondo/core/autograd.h"
#include "rondo/core/check.h"
#include "rondo/core/launch.h"
#include "rondo/core/numeric.h"
#include "rondo/kernels/ops.h"

// Checks and helpers for the ops' entry points.

namespace rondo {

/// `first` must be there, with at least one dimension; the others may be absent. All are on the
/// current device, in one compute dtype.
void check_floats(std::string_view op, const Tensor& first,
                  std::initializer_list<const Tensor*> others = {});
/// The same, but `first` needs no dimension.
void check_elements(std::string_view op, const Tensor& first,
                    std::initializer_list<const Tensor*> others = {});
/// An int32 tensor on the current device.
void check_indices(std::string_view op, std::string_view name, const Tensor& tensor);
void check_shape(std::string_view op, std::string_view name, const Tensor& tensor,
                 const Shape& expected);

/// A tensor of any dtype on the current device.
void check_present(std::string_view op, const Tensor& tensor);
/// `dimension` counted from the first. As in PyTorch, a single number has the dimension 0.
int checked_dimension(std::string_view op, const Shape& shape, int dimension);
/// A flag for each dimension of `shape`.
std::vector<bool> checked_dimensions(std::string_view op, const Shape& shape, const Dims& dims);

/// A shape as [outer, length, inner], where `length` spans its dimensions from `first` to `last`.
struct Along {
  Along(const Shape& shape, int first, int last);
  Along(const Shape& shape, int dimension) : Along(shape, dimension, dimension) {}

  std::int64_t outer = 1, length = 1, inner = 1;
};

/// The product of all dimensions but the last.
std::int64_t rows_of(const Tensor& tensor);
/// The tensor's shape, with another last dimension.
Shape with_width(const Tensor& tensor, std::int64_t width);

}  // namespace rondo
