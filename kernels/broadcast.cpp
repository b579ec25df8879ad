#include "rondo/kernels/broadcast.h"

#include <algorithm>

#include "rondo/core/elementwise.h"
#include "rondo/kernels/arithmetic.h"
#include "rondo/kernels/select.h"

namespace rondo {

Walk walk_with_strides(const Shape& shape, std::span<const Shape> strides) {
  if (numel(shape) == 0) return {.rows = 0};
  struct Dimension {
    std::int64_t size;
    Walk::Offsets strides;
  };
  std::vector<Dimension> merged;  // the innermost first
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    Dimension next{shape[i], {}};
    bool continues = !merged.empty();
    for (std::size_t array = 0; array < strides.size(); ++array) {
      next.strides[array] = strides[array][i];
      continues =
          continues && strides[array][i] == merged.back().size * merged.back().strides[array];
    }
    if (continues) {
      merged.back().size *= next.size;
    } else {
      merged.push_back(next);
    }
  }
  if (merged.empty()) return {};
  RONDO_CHECK(merged.size() <= Walk::kMaxRank + 1,
              "{} has more than {} dimensions that are broadcast or permuted apart from their "
              "neighbours. Do it in two steps.",
              to_string(shape), Walk::kMaxRank + 1);
  Walk walk{.width = merged[0].size, .steps = merged[0].strides};
  for (const Dimension& dimension : std::span(merged).subspan(1)) {
    walk.rows *= dimension.size;
    walk.sizes[walk.rank] = dimension.size;
    walk.strides[walk.rank++] = dimension.strides;
  }
  return walk;
}

Shape strides_of(const Shape& shape, std::size_t rank) {
  Shape strides(rank, 0);
  std::int64_t stride = 1;
  for (std::size_t i = 1; i <= shape.size(); ++i) {
    if (shape[shape.size() - i] != 1) strides[rank - i] = stride;
    stride *= shape[shape.size() - i];
  }
  return strides;
}

Walk walk_of(const Shape& shape, std::initializer_list<Shape> arrays) {
  std::vector<Shape> strides;
  for (const Shape& array : arrays) strides.push_back(strides_of(array, shape.size()));
  return walk_with_strides(shape, strides);
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  auto size = shape.end() - std::ssize(shorter);
  for (const std::int64_t other : shorter) {
    RONDO_CHECK(*size == other || *size == 1 || other == 1,
                "{}: the shapes {} and {} do not broadcast", op, to_string(a), to_string(b));
    if (*size == 1) *size = other;
    ++size;
  }
  return shape;
}

void check_broadcasts_to(std::string_view op, std::string_view name, const Shape& shape,
                         const Shape& target) {
  const auto fits = [](std::int64_t size, std::int64_t wanted) {
    return size == 1 || size == wanted;
  };
  RONDO_CHECK(shape.size() <= target.size() &&
                  std::equal(shape.rbegin(), shape.rend(), target.rbegin(), fits),
              "{}: {} has the shape {}, which does not broadcast to {}", op, name, to_string(shape),
              to_string(target));
}

float rounded_to(DType dtype, double number) {
  auto value = static_cast<float>(number);
  float stored = 0;
  convert(&value, DType::fp32, &stored, dtype, 1);
  convert(&stored, dtype, &value, DType::fp32, 1);
  return value;
}

void map_into(const Tensor& out, Formula formula, const Operand& a, const Operand& b,
              const Operand& c, double d) {
  launch(MapElements{formula,
                     out.dtype(),
                     {address_of(a.tensor), address_of(b.tensor), address_of(c.tensor)},
                     {static_cast<float>(a.number), static_cast<float>(b.number),
                      static_cast<float>(c.number), static_cast<float>(d)},
                     address_of(out),
                     walk_of(out.shape(), {a.tensor.shape(), b.tensor.shape(), c.tensor.shape()})});
}

Tensor map(Formula formula, const Tensor& a, const Operand& b, const Operand& c, double d) {
  Tensor out = empty(a.shape(), a.dtype());
  map_into(out, formula, a, b, c, d);
  return out;
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  Tensor out = empty(shape, x.dtype());
  launch(SelectElements{
      x.dtype(), {address_of(x)}, {}, nullptr, address_of(out), walk_of(shape, {x.shape()})});
  return out;
}

void add_unrounded(Gradients& gradients, int input, const Tensor& gradient, DType dtype) {
  const bool stays = dtype == DType::fp32 || gradients.variable(input)->sink.defined();
  gradients.add(input, stays ? gradient : cast(gradient, dtype));
}

void add_summed(Gradients& gradients, int input, const Tensor& gradient, const Shape& shape) {
  if (gradient.numel() == numel(shape)) return gradients.add(input, view(gradient, 0, shape));
  add_unrounded(gradients, input, sum_to(gradient, shape), gradient.dtype());
}

}  // namespace rondo
