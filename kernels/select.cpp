#include "rondo/kernels/select.h"

#include <cmath>

#include "rondo/core/elementwise.h"
#include "rondo/kernels/broadcast.h"

namespace rondo {
namespace {

constexpr Relation kEqual{.equal = true};
constexpr Relation kUnequal{.less = true, .greater = true, .unordered = true};
constexpr Relation kLess{.less = true};
constexpr Relation kAtMost{.less = true, .equal = true};
constexpr Relation kGreater{.greater = true};
constexpr Relation kAtLeast{.equal = true, .greater = true};

void check_dtype(std::string_view op, DType dtype) {
  RONDO_CHECK(is_compute_dtype(dtype) || dtype == DType::uint8 || dtype == DType::int32 ||
                  dtype == DType::int64,
              "{}: expected fp32, bf16, fp16, uint8, int32 or int64, found {}", op,
              to_string(dtype));
}

void check_mask(std::string_view op, const Tensor& mask) {
  check_present(op, mask);
  RONDO_CHECK(mask.dtype() == DType::uint8, "{}: a mask is uint8, as comparisons give, not {}", op,
              to_string(mask.dtype()));
}

// Of two operands, at least one of which is a tensor.
DType common_dtype(std::string_view op, const Operand& a, const Operand& b) {
  if (!a.is_number) check_present(op, a.tensor);
  if (!b.is_number) check_present(op, b.tensor);
  const DType dtype = (a.is_number ? b : a).tensor.dtype();
  check_dtype(op, dtype);
  RONDO_CHECK(b.is_number || b.tensor.dtype() == dtype,
              "{}: the dtypes {} and {} differ. Convert one with to_dtype.", op, to_string(dtype),
              to_string(b.tensor.dtype()));
  return dtype;
}

// Whether an integer dtype's range has `whole`.
bool holds(DType dtype, double whole) {
  const double end = dtype == DType::uint8 ? 256 : dtype == DType::int32 ? 0x1p31 : 0x1p63;
  return whole < end && whole >= (dtype == DType::uint8 ? 0 : -end);
}

ElementSource source_of(std::string_view op, const Operand& operand, DType dtype) {
  ElementSource source{address_of(operand.tensor)};
  if (is_compute_dtype(dtype)) {
    const auto value = static_cast<float>(operand.number);
    convert(&value, DType::fp32, &source.bits, dtype, 1);
  } else {
    RONDO_CHECK(operand.number == std::floor(operand.number) && holds(dtype, operand.number),
                "{}: {} cannot hold the number {}", op, to_string(dtype), operand.number);
    source.bits = static_cast<std::int64_t>(operand.number);
  }
  return source;
}

// Turns a comparison of integers with any number into one with a number of their dtype.
void make_whole(Relation& relation, double& number, DType dtype) {
  const double whole = std::floor(number);
  if (holds(dtype, whole)) {
    if (whole != number) relation.equal = relation.less;
    number = whole;
    return;
  }
  const bool answer = number > 0   ? relation.less
                      : number < 0 ? relation.greater
                                   : relation.unordered;
  relation = {answer, answer, answer, answer};
  number = 0;
}

Tensor compare(std::string_view op, Relation relation, const Tensor& a, Operand b) {
  const DType dtype = common_dtype(op, a, b);
  if (b.is_number && !is_compute_dtype(dtype)) make_whole(relation, b.number, dtype);
  Tensor mask = empty(broadcast_shapes(op, a.shape(), b.tensor.shape()), DType::uint8);
  launch(CompareElements{relation,
                         dtype,
                         {address_of(a)},
                         source_of(op, b, dtype),
                         address_of<std::uint8_t>(mask),
                         walk_of(mask.shape(), {a.shape(), b.tensor.shape()})});
  return mask;
}

Tensor selected(std::string_view op, const Tensor& mask, const Operand& a, const Operand& b) {
  check_mask(op, mask);
  const DType dtype = common_dtype(op, a, b);
  const std::array shapes{a.tensor.shape(), b.tensor.shape()};
  Tensor y =
      empty(broadcast_shapes(op, mask.shape(), broadcast_shapes(op, shapes[0], shapes[1])), dtype);
  record({&a.tensor, &b.tensor}, {&y}, [mask, shapes](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    if (gradients.wants(0)) add_summed(gradients, 0, where(mask, dy, 0), shapes[0]);
    if (gradients.wants(1)) add_summed(gradients, 1, where(mask, 0, dy), shapes[1]);
  });
  launch(SelectElements{dtype, source_of(op, a, dtype), source_of(op, b, dtype),
                        address_of<std::uint8_t>(mask), address_of(y),
                        walk_of(y.shape(), {shapes[0], shapes[1], mask.shape()})});
  return y;
}

}  // namespace

Tensor eq(const Tensor& a, const Tensor& b) { return compare("eq", kEqual, a, b); }
Tensor eq(const Tensor& a, double b) { return compare("eq", kEqual, a, b); }
Tensor ne(const Tensor& a, const Tensor& b) { return compare("ne", kUnequal, a, b); }
Tensor ne(const Tensor& a, double b) { return compare("ne", kUnequal, a, b); }
Tensor lt(const Tensor& a, const Tensor& b) { return compare("lt", kLess, a, b); }
Tensor lt(const Tensor& a, double b) { return compare("lt", kLess, a, b); }
Tensor le(const Tensor& a, const Tensor& b) { return compare("le", kAtMost, a, b); }
Tensor le(const Tensor& a, double b) { return compare("le", kAtMost, a, b); }
Tensor gt(const Tensor& a, const Tensor& b) { return compare("gt", kGreater, a, b); }
Tensor gt(const Tensor& a, double b) { return compare("gt", kGreater, a, b); }
Tensor ge(const Tensor& a, const Tensor& b) { return compare("ge", kAtLeast, a, b); }
Tensor ge(const Tensor& a, double b) { return compare("ge", kAtLeast, a, b); }

Tensor logical_not(const Tensor& mask) { return compare("logical_not", kEqual, mask, 0); }

Tensor logical_and(const Tensor& a, const Tensor& b) {
  constexpr std::string_view kOp = "logical_and";
  return selected(kOp, compare(kOp, kUnequal, a, 0), compare(kOp, kUnequal, b, 0), 0);
}

Tensor logical_or(const Tensor& a, const Tensor& b) {
  constexpr std::string_view kOp = "logical_or";
  return selected(kOp, compare(kOp, kUnequal, a, 0), 1, compare(kOp, kUnequal, b, 0));
}

Tensor where(const Tensor& mask, const Tensor& a, const Tensor& b) {
  return selected("where", mask, a, b);
}
Tensor where(const Tensor& mask, const Tensor& a, double b) {
  return selected("where", mask, a, b);
}
Tensor where(const Tensor& mask, double a, const Tensor& b) {
  return selected("where", mask, a, b);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, double value) {
  return selected("masked_fill", mask, value, x);
}

Tensor to_dtype(const Tensor& x, DType dtype) {
  check_present("to_dtype", x);
  check_dtype("to_dtype", x.dtype());
  check_dtype("to_dtype", dtype);
  if (dtype == x.dtype()) return x;
  if (!is_compute_dtype(x.dtype()) || !is_compute_dtype(dtype)) {
    Tensor y = empty(x.shape(), dtype);
    launch(ConvertElements{x.dtype(), address_of(x), dtype, address_of(y), x.numel()});
    return y;
  }
  Tensor y = cast(x, dtype);
  const auto backward = [original = x.dtype()](Gradients& gradients) {
    gradients.add(0, cast(gradients.of_output(), original));
  };
  record({&x}, {&y}, backward, Saves::nothing);
  return y;
}

Tensor detach(const Tensor& x) {
  Tensor same = x;
  TensorParts::set_variable(same, nullptr);
  return same;
}

Tensor to_device(const Tensor& tensor) {
  RONDO_CHECK(tensor.on_host(), "to_device: expected a tensor in host memory");
  // The caller may change its tensor before a device has read it.
  return copy_here(copy_on_heap(tensor));
}

}  // namespace rondo
