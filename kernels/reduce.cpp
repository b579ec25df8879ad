#include "rondo/kernels/reduce.h"

#include "rondo/kernels/broadcast.h"

namespace rondo {
namespace {

// In fp32, as [outer, 1, inner].
ValuesAndIndices reduced_along(Reducer reducer, const Tensor& x, Along along, double divisor = 1) {
  ValuesAndIndices result{x, {}};
  do {
    const ValuesAndIndices last = result;
    ReduceParts pass{reducer,
                     last.values.dtype(),
                     address_of(last.values),
                     address_of<std::int32_t>(last.indices),
                     nullptr,
                     nullptr,
                     along.outer,
                     along.length,
                     along.inner};
    along.length = pass.parts();
    result.values = empty({along.outer, along.length, along.inner}, DType::fp32);
    if (reducer != Reducer::sum) result.indices = empty(result.values.shape(), DType::int32);
    pass.out = address_of<float>(result.values);
    pass.indices = address_of<std::int32_t>(result.indices);
    if (along.length == 1) pass.divisor = static_cast<float>(divisor);
    launch(pass);
  } while (along.length > 1);
  return result;
}

// In fp32, over what `shape` would be broadcast along. Neighbouring dimensions go together.
Tensor reduced_to(Reducer reducer, const Tensor& x, const Shape& shape, double divisor = 1) {
  Shape wanted(x.rank() - shape.size(), 1);
  wanted.insert(wanted.end(), shape.begin(), shape.end());
  Shape sizes = x.shape();
  Tensor result = detached(x);
  if (sizes == wanted) return view(to_dtype(result, DType::fp32), 0, shape);
  for (int last = x.rank() - 1; last >= 0; --last) {
    if (sizes[last] == wanted[last]) continue;
    int first = last;
    while (first > 0 && wanted[first - 1] == 1) --first;
    const Along along(sizes, first, last);
    std::fill(sizes.begin() + first, sizes.begin() + last + 1, 1);
    result = reduced_along(reducer, result, along, sizes == wanted ? divisor : 1).values;
  }
  return view(result, 0, shape);
}

struct ReducedShapes {
  /// With ones in place of the reduced dimensions.
  Shape kept;
  Shape result;
  /// The elements that go into each of the result's.
  std::int64_t count = 1;
};

ReducedShapes reduced_shapes(std::string_view op, Reducer reducer, const Tensor& x,
                             const Dims& dims, bool keepdim) {
  check_elements(op, x);
  const std::vector<bool> is_reduced = checked_dimensions(op, x.shape(), dims);
  ReducedShapes shapes;
  for (int i = 0; i < x.rank(); ++i) {
    shapes.kept.push_back(is_reduced[i] ? 1 : x.size(i));
    if (keepdim || !is_reduced[i]) shapes.result.push_back(shapes.kept.back());
    if (is_reduced[i]) shapes.count *= x.size(i);
  }
  RONDO_CHECK(reducer == Reducer::sum || shapes.count > 0,
              "{}: a reduced dimension of {} is empty, so it has no extreme", op,
              to_string(x.shape()));
  return shapes;
}

Tensor sum_over(std::string_view op, const Tensor& x, const Dims& dims, bool keepdim,
                bool is_mean) {
  const ReducedShapes shapes = reduced_shapes(op, Reducer::sum, x, dims, keepdim);
  const double divisor = is_mean ? static_cast<double>(shapes.count) : 1;
  Tensor y = view(to_dtype(sum_to(x, shapes.kept, divisor), x.dtype()), 0, shapes.result);
  const auto backward = [kept = shapes.kept, whole = x.shape(), divisor](Gradients& gradients) {
    const Tensor dy = view(gradients.of_output(), 0, kept);
    gradients.add(0, broadcast_to(divisor == 1 ? dy : div(dy, divisor), whole));
  };
  record({&x}, {&y}, backward, Saves::nothing);
  return y;
}

// As in PyTorch, the NaNs of max(x) share its gradient, but amax gives NaN to all that it compared.
enum class Nans { tie, spoil };

Tensor extreme_over(std::string_view op, Reducer reducer, const Tensor& x, const Dims& dims,
                    bool keepdim, Nans nans) {
  const ReducedShapes shapes = reduced_shapes(op, reducer, x, dims, keepdim);
  const Tensor extremes = to_dtype(reduced_to(reducer, x, shapes.kept), x.dtype());
  Tensor y = view(extremes, 0, shapes.result);
  record({&x}, {&y}, [x, extremes, nans](Gradients& gradients) {
    const Tensor ties = map(Formula::ties, x, extremes, nans == Nans::tie ? 1 : 0);
    const Tensor dy = to_dtype(view(gradients.of_output(), 0, extremes.shape()), DType::fp32);
    const Tensor shares = to_dtype(div(dy, sum_to(ties, dy.shape())), x.dtype());
    gradients.add(0, map(Formula::product, ties, shares));
  });
  return y;
}

Tensor place_of_extreme(std::string_view op, Reducer reducer, const Tensor& x, const Dims& dims,
                        bool keepdim) {
  const ReducedShapes shapes = reduced_shapes(op, reducer, x, dims, keepdim);
  RONDO_CHECK(shapes.count <= INT32_MAX, "{}: int32 cannot hold an index into {}", op,
              to_string(x.shape()));
  const Along along = dims.list.empty()
                          ? Along(x.shape(), 0, x.rank() - 1)
                          : Along(x.shape(), checked_dimension(op, x.shape(), dims.list[0]));
  return view(reduced_along(reducer, x, along).indices, 0, shapes.result);
}

ValuesAndIndices extreme_along(std::string_view op, Reducer reducer, const Tensor& x, int dim,
                               bool keepdim) {
  const Tensor indices = place_of_extreme(op, reducer, x, dim, true);
  const Tensor values = gather(x, dim, indices);
  if (keepdim) return {values, indices};
  return {squeeze(values, dim), squeeze(indices, dim)};
}

}  // namespace

Tensor sum_to(const Tensor& x, const Shape& shape, double divisor) {
  return reduced_to(Reducer::sum, x, shape, divisor);
}

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  return sum_over("sum", x, dims, keepdim, false);
}
Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  return sum_over("mean", x, dims, keepdim, true);
}

Tensor max(const Tensor& x) { return extreme_over("max", Reducer::max, x, {}, false, Nans::tie); }
Tensor min(const Tensor& x) { return extreme_over("min", Reducer::min, x, {}, false, Nans::tie); }

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme_over("amax", Reducer::max, x, dims, keepdim, Nans::spoil);
}
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme_over("amin", Reducer::min, x, dims, keepdim, Nans::spoil);
}

ValuesAndIndices max(const Tensor& x, int dim, bool keepdim) {
  return extreme_along("max", Reducer::max, x, dim, keepdim);
}
ValuesAndIndices min(const Tensor& x, int dim, bool keepdim) {
  return extreme_along("min", Reducer::min, x, dim, keepdim);
}

Tensor argmax(const Tensor& x, int dim, bool keepdim) {
  return place_of_extreme("argmax", Reducer::max, x, dim, keepdim);
}
Tensor argmin(const Tensor& x, int dim, bool keepdim) {
  return place_of_extreme("argmin", Reducer::min, x, dim, keepdim);
}
Tensor argmax(const Tensor& x) { return place_of_extreme("argmax", Reducer::max, x, {}, false); }
Tensor argmin(const Tensor& x) { return place_of_extreme("argmin", Reducer::min, x, {}, false); }

}  // namespace rondo
