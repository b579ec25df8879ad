#include <algorithm>
#include <numeric>

#include "rondo/kernels/broadcast.h"
#include "rondo/kernels/select.h"
#include "rondo/kernels/slice.h"

namespace rondo {
namespace {

// `dims` has been checked.
Tensor permuted(const Tensor& x, const std::vector<int>& dims) {
  const Shape all_strides = strides_of(x.shape(), x.rank());
  Shape shape;
  Shape strides;
  for (const int dim : dims) {
    shape.push_back(x.size(dim));
    strides.push_back(all_strides[dim]);
  }
  const Walk walk = walk_with_strides(shape, std::array{strides});
  if (walk.rank == 0) return view(x, 0, shape);  // no element moves
  Tensor y = empty(shape, x.dtype());
  if (walk.steps[0] == 1) {
    launch(SelectElements{x.dtype(), {address_of(x)}, {}, nullptr, address_of(y), walk});
    return y;
  }

  // The matrices span the dimensions that are contiguous in y and in x. The others are the batch.
  TransposeMatrices transposition{.dtype = x.dtype(),
                                  .from = address_of(x),
                                  .from_stride = walk.steps[0],
                                  .to = address_of(y),
                                  .rows = walk.width};
  Walk& batch = transposition.batch;
  std::int64_t to_stride = walk.width;
  for (int i = 0; i < walk.rank; to_stride *= walk.sizes[i++]) {
    if (walk.strides[i][0] == 1) {
      transposition.columns = walk.sizes[i];
      transposition.to_stride = to_stride;
    } else {
      batch.rows *= walk.sizes[i];
      batch.sizes[batch.rank] = walk.sizes[i];
      batch.strides[batch.rank++] = {walk.strides[i][0], to_stride};
    }
  }
  launch(transposition);
  return y;
}

}  // namespace

Tensor reshape(const Tensor& x, Shape shape) {
  check_present("reshape", x);
  const Shape asked = shape;
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  bool fits = std::all_of(shape.begin(), shape.end(), [](std::int64_t size) { return size >= 0; });
  if (fits && open != shape.end()) {
    fits = numel(shape) > 0;
    if (fits) *open = x.numel() / numel(shape);
  }
  RONDO_CHECK(fits && numel(shape) == x.numel(), "reshape: {} cannot take the shape {}",
              to_string(x.shape()), to_string(asked));
  if (shape == x.shape()) return x;
  Tensor y = view(x, 0, std::move(shape));
  const auto backward = [original = x.shape()](Gradients& gradients) {
    gradients.add(0, view(gradients.of_output(), 0, original));
  };
  record({&x}, {&y}, backward, Saves::nothing);
  return y;
}

Tensor flatten(const Tensor& x, int start_dim, int end_dim) {
  check_present("flatten", x);
  const int first = checked_dimension("flatten", x.shape(), start_dim);
  const int last = checked_dimension("flatten", x.shape(), end_dim);
  RONDO_CHECK(first <= last, "flatten: dimension {} of {} comes after dimension {}", start_dim,
              to_string(x.shape()), end_dim);
  Shape shape = x.rank() > 0 ? x.shape() : Shape{1};
  shape[first] = Along(shape, first, last).length;
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  return reshape(x, std::move(shape));
}

Tensor squeeze(const Tensor& x, const Dims& dims) {
  check_present("squeeze", x);
  const std::vector<bool> is_listed = checked_dimensions("squeeze", x.shape(), dims);
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (!is_listed[i] || x.size(i) != 1) shape.push_back(x.size(i));
  }
  return reshape(x, std::move(shape));
}

Tensor unsqueeze(const Tensor& x, int dim) {
  check_present("unsqueeze", x);
  RONDO_CHECK(dim >= -x.rank() - 1 && dim <= x.rank(),
              "unsqueeze: the shape {} has no place for a dimension {}", to_string(x.shape()), dim);
  Shape shape = x.shape();
  shape.insert(shape.begin() + (dim < 0 ? dim + x.rank() + 1 : dim), 1);
  return reshape(x, std::move(shape));
}

Tensor permute(const Tensor& x, std::vector<int> dims) {
  check_present("permute", x);
  RONDO_CHECK(std::ssize(dims) == x.rank(), "permute: {} is no order of the dimensions of {}",
              to_string(Shape(dims.begin(), dims.end())), to_string(x.shape()));
  checked_dimensions("permute", x.shape(), dims);
  std::vector<int> inverse(dims.size());
  for (int i = 0; i < x.rank(); ++i) {
    dims[i] = checked_dimension("permute", x.shape(), dims[i]);
    inverse[dims[i]] = i;
  }
  if (std::is_sorted(dims.begin(), dims.end())) return x;
  Tensor y = permuted(x, dims);
  const auto backward = [inverse](Gradients& gradients) {
    gradients.add(0, permuted(gradients.of_output(), inverse));
  };
  record({&x}, {&y}, backward, Saves::nothing);
  return y;
}

Tensor transpose(const Tensor& x, int dim0, int dim1) {
  check_present("transpose", x);
  dim0 = checked_dimension("transpose", x.shape(), dim0);
  dim1 = checked_dimension("transpose", x.shape(), dim1);
  if (dim0 == dim1) return x;
  std::vector<int> dims(x.rank());
  std::iota(dims.begin(), dims.end(), 0);
  std::swap(dims[dim0], dims[dim1]);
  return permute(x, std::move(dims));
}

Tensor expand(const Tensor& x, Shape shape) {
  check_present("expand", x);
  for (int i = 1; i <= std::min<int>(x.rank(), shape.size()); ++i) {
    if (shape.end()[-i] == -1) shape.end()[-i] = x.size(-i);
  }
  RONDO_CHECK(std::all_of(shape.begin(), shape.end(), [](std::int64_t size) { return size >= 0; }),
              "expand: {} cannot take the shape {}", to_string(x.shape()), to_string(shape));
  check_broadcasts_to("expand", "x", x.shape(), shape);
  if (numel(shape) == x.numel()) return reshape(x, std::move(shape));
  Tensor y = broadcast_to(x, shape);
  const auto backward = [original = x.shape()](Gradients& gradients) {
    add_summed(gradients, 0, gradients.of_output(), original);
  };
  record({&x}, {&y}, backward, Saves::nothing);
  return y;
}

}  // namespace rondo
