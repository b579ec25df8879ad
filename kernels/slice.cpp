#include "rondo/kernels/slice.h"

#include <algorithm>
#include <memory>

#include "rondo/core/elementwise.h"
#include "rondo/kernels/broadcast.h"
#include "rondo/kernels/embedding.h"

namespace rondo {
namespace {

int dimension_of(std::string_view op, const Tensor& x, int dimension) {
  RONDO_CHECK(x.defined(), "{}: a tensor is missing", op);
  RONDO_CHECK(dimension >= -x.rank() && dimension < x.rank(),
              "{}: the shape {} has no dimension {}", op, to_string(x.shape()), dimension);
  check_resident(op, {&x});
  return dimension < 0 ? dimension + x.rank() : dimension;
}

Shape with_size(Shape shape, int dimension, std::int64_t size) {
  shape[dimension] = size;
  return shape;
}

// Copies `size` entries along `dimension`, from the index `first` in one to `place` in the other.
void copy_along(int dimension, const Tensor& from, std::int64_t first, const Tensor& to,
                std::int64_t place, std::int64_t size) {
  const auto middle = to.shape().begin() + dimension;
  const std::int64_t rows = numel({to.shape().begin(), middle});
  const std::int64_t entry = numel({middle + 1, to.shape().end()}) * size_of(to.dtype());
  if (rows * size * entry == 0) return;
  launch(CopyRows{address_of<std::byte>(from) + first * entry, from.size(dimension) * entry,
                  address_of<std::byte>(to) + place * entry, to.size(dimension) * entry, rows,
                  size * entry});
}

Tensor copy_of_range(const Tensor& x, int dimension, IndexRange range) {
  Tensor piece = empty(with_size(x.shape(), dimension, range.end - range.begin), x.dtype());
  copy_along(dimension, x, range.begin, piece, 0, range.end - range.begin);
  return piece;
}

// By a kernel, since a copy from the host would wait for the device.
Tensor counted(std::int64_t first, std::int64_t step, std::int64_t count) {
  Tensor indices = empty({count}, DType::int32);
  launch(CountElements{address_of<std::int32_t>(indices), first, step, count});
  return indices;
}

// `index` has the result's shape, or is a list.
Tensor picked(std::string_view op, const Tensor& x, int dimension, const Tensor& index,
              Shape shape) {
  const Along along(x.shape(), dimension);
  if (index.on_host()) {
    for (const std::int32_t i : index.elements<std::int32_t>()) {
      RONDO_CHECK(i >= 0 && i < along.length, "{}: the index {} is outside dimension {} of {}", op,
                  i, dimension, to_string(x.shape()));
    }
  }
  const Picks picks{address_of<std::int32_t>(index),
                    index.shape() != shape,
                    along.outer,
                    along.length,
                    Along(shape, dimension).length,
                    along.inner};
  Tensor y = empty(std::move(shape), x.dtype());
  // The index is held, since `picks` points into it.
  record({&x}, {&y}, [index, picks, whole = x.shape()](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    const Tensor dx = zeros(whole, DType::fp32);
    // Rows of one table have a kernel that also shares out the index among threads.
    if (picks.outer == 1 && (picks.is_list || picks.inner == 1) && dy.numel() > 0) {
      launch(EmbeddingBackward{dy.dtype(), address_of(dy), picks.index, address_of<float>(dx),
                               picks.count, picks.length, picks.inner});
    } else {
      const Tensor terms = to_dtype(dy, DType::fp32);
      launch(GatherBackward{address_of<float>(terms), address_of<float>(dx), picks});
    }
    add_unrounded(gradients, 0, dx, dy.dtype());
  });
  launch(GatherElements{x.dtype(), address_of(x), address_of(y), picks});
  return y;
}

}  // namespace

std::vector<Tensor> slices(const Tensor& x, int dimension, std::span<const IndexRange> ranges) {
  dimension = dimension_of("slice", x, dimension);
  // The pieces write their gradients into one tensor. It is `whole`'s, which nothing else sees, and
  // is passed on to x once they all have.
  const auto sum = std::make_shared<Tensor>();
  Tensor whole = x;
  const auto pass_on = [sum](Gradients& gradients) { gradients.add(0, std::exchange(*sum, {})); };
  record({&x}, {&whole}, pass_on, Saves::nothing);

  std::vector<Tensor> pieces;
  std::int64_t reached = 0;
  for (const IndexRange range : ranges) {
    RONDO_CHECK(
        reached <= range.begin && range.begin <= range.end && range.end <= x.size(dimension),
        "slice: [{}, {}) is not within [{}, {}) of dimension {} of {}", range.begin, range.end,
        reached, x.size(dimension), dimension, to_string(x.shape()));
    reached = range.end;
    const auto backward = [sum, dimension, range, shape = x.shape()](Gradients& gradients) {
      const Tensor& gradient = gradients.of_output();
      if (!sum->defined()) gradients.add(0, *sum = zeros(shape, gradient.dtype()));
      copy_along(dimension, gradient, 0, *sum, range.begin, range.end - range.begin);
    };
    record({&whole}, {&pieces.emplace_back(copy_of_range(x, dimension, range))}, backward,
           Saves::nothing);
  }
  return pieces;
}

Tensor concatenate(std::span<const Tensor> pieces, int dimension, std::string_view op) {
  RONDO_CHECK(!pieces.empty(), "{}: there are no tensors", op);
  const Tensor& first = pieces.front();
  dimension = dimension_of(op, first, dimension);
  std::int64_t total = 0;
  for (const Tensor& piece : pieces) {
    RONDO_CHECK(piece.defined(), "{}: a tensor is missing", op);
    RONDO_CHECK(piece.dtype() == first.dtype() && piece.rank() == first.rank() &&
                    piece.shape() == with_size(first.shape(), dimension, piece.size(dimension)),
                "{}: {} {} and {} {} differ in more than dimension {}", op,
                to_string(first.dtype()), to_string(first.shape()), to_string(piece.dtype()),
                to_string(piece.shape()), dimension);
    check_resident(op, {&piece});
    total += piece.size(dimension);
  }

  // Each piece is an op of its own, which takes its part of the gradient and passes the whole on.
  Tensor whole = empty(with_size(first.shape(), dimension, total), first.dtype());
  IndexRange range;
  for (const Tensor& piece : pieces) {
    range = {range.end, range.end + piece.size(dimension)};
    copy_along(dimension, piece, 0, whole, range.begin, piece.size(dimension));
    const auto backward = [dimension, range](Gradients& gradients) {
      const Tensor& gradient = gradients.of_output();
      if (gradients.wants(0)) gradients.add(0, copy_of_range(gradient, dimension, range));
      gradients.add(1, gradient);
    };
    const Tensor so_far = whole;
    record({&piece, &so_far}, {&whole}, backward, Saves::nothing);
  }
  return whole;
}

Tensor slice(const Tensor& x, int dim, std::int64_t begin, std::int64_t end, std::int64_t step) {
  dim = dimension_of("slice", x, dim);
  RONDO_CHECK(step > 0, "slice: the step must be positive, not {}", step);
  const auto clipped = [size = x.size(dim)](std::int64_t bound) {
    return std::clamp<std::int64_t>(bound < 0 ? bound + size : bound, 0, size);
  };
  const IndexRange range{clipped(begin), std::max(clipped(begin), clipped(end))};
  if (step == 1 || range.begin == range.end) return slices(x, dim, {&range, 1}).front();
  RONDO_CHECK(range.end <= INT32_MAX, "slice: dimension {} of {} is too long for a step", dim,
              to_string(x.shape()));
  return index_select(x, dim, counted(range.begin, step, (range.end - range.begin - 1) / step + 1));
}

Tensor select(const Tensor& x, int dim, std::int64_t index) {
  dim = dimension_of("select", x, dim);
  RONDO_CHECK(index >= -x.size(dim) && index < x.size(dim),
              "select: the index {} is outside dimension {} of {}", index, dim,
              to_string(x.shape()));
  if (index < 0) index += x.size(dim);
  return squeeze(slice(x, dim, index, index + 1), dim);
}

std::vector<Tensor> split_with_sizes(const Tensor& x, const Shape& sizes, int dim) {
  dim = dimension_of("split_with_sizes", x, dim);
  std::vector<IndexRange> ranges;
  std::int64_t end = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > x.size(dim) - end) break;
    ranges.push_back({end, end + size});
    end += size;
  }
  RONDO_CHECK(ranges.size() == sizes.size() && end == x.size(dim),
              "split_with_sizes: {} do not add up to dimension {} of {}", to_string(sizes), dim,
              to_string(x.shape()));
  return slices(x, dim, ranges);
}

std::vector<Tensor> split(const Tensor& x, std::int64_t size, int dim) {
  const std::int64_t length = x.size(dimension_of("split", x, dim));
  RONDO_CHECK(size > 0, "split: the size must be positive, not {}", size);
  Shape sizes(length / size, size);
  if (length % size != 0 || length == 0) sizes.push_back(length % size);
  return split_with_sizes(x, sizes, dim);
}

std::vector<Tensor> chunk(const Tensor& x, std::int64_t chunks, int dim) {
  const std::int64_t length = x.size(dimension_of("chunk", x, dim));
  RONDO_CHECK(chunks > 0, "chunk: the number of chunks must be positive, not {}", chunks);
  return length == 0 ? split_with_sizes(x, Shape(chunks, 0), dim)
                     : split(x, (length - 1) / chunks + 1, dim);
}

Tensor cat(const std::vector<Tensor>& tensors, int dim) { return concatenate(tensors, dim, "cat"); }

Tensor stack(const std::vector<Tensor>& tensors, int dim) {
  std::vector<Tensor> pieces;
  for (const Tensor& tensor : tensors) {
    check_present("stack", tensor);
    RONDO_CHECK(tensor.shape() == tensors[0].shape(), "stack: the shapes {} and {} differ",
                to_string(tensors[0].shape()), to_string(tensor.shape()));
    RONDO_CHECK(dim >= -tensor.rank() - 1 && dim <= tensor.rank(),
                "stack: the shape {} has no place for a dimension {}", to_string(tensor.shape()),
                dim);
    pieces.push_back(unsqueeze(tensor, dim));
  }
  return concatenate(pieces, dim, "stack");
}

Tensor arange(std::int64_t count) {
  RONDO_CHECK(count >= 0 && count <= INT32_MAX, "arange: int32 cannot count to {}", count);
  return counted(0, 1, count);
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  check_present("gather", x);
  check_indices("gather", "index", index);
  dim = checked_dimension("gather", x.shape(), dim);
  bool fits = index.rank() == x.rank();
  for (int i = 0; fits && i < x.rank(); ++i) fits = i == dim || index.size(i) <= x.size(i);
  RONDO_CHECK(fits, "gather: an index of the shape {} does not fit in {}, apart from dimension {}",
              to_string(index.shape()), to_string(x.shape()), dim);
  Tensor part = x;
  for (int i = 0; i < x.rank(); ++i) {
    if (i != dim && index.size(i) < x.size(i)) part = slice(part, i, 0, index.size(i));
  }
  return picked("gather", part, dim, index, index.shape());
}

Tensor index_select(const Tensor& x, int dim, const Tensor& index) {
  dim = dimension_of("index_select", x, dim);
  check_indices("index_select", "index", index);
  RONDO_CHECK(index.rank() <= 1, "index_select: the index into {} must be a list, not {}",
              to_string(x.shape()), to_string(index.shape()));
  return picked("index_select", x, dim, index, with_size(x.shape(), dim, index.numel()));
}

}  // namespace rondo
