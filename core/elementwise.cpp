#include "rondo/core/elementwise.h"

#include "rondo/core/check.h"
#include "rondo/core/launch.h"
#include "rondo/core/numeric.h"

namespace rondo {

Tensor zeros(Shape shape, DType dtype) {
  Tensor tensor = empty(std::move(shape), dtype);
  Context::current().stream().zero(address_of(tensor), tensor.bytes());
  return tensor;
}

Tensor full(Shape shape, DType dtype, float value) {
  RONDO_CHECK(is_compute_dtype(dtype),
              "full: expected fp32, bf16 or fp16, found {}. Convert the result with to_dtype.",
              to_string(dtype));
  Tensor tensor = empty(std::move(shape), dtype);
  launch(Fill{dtype, address_of(tensor), value, tensor.numel()});
  return tensor;
}

Tensor cast(const Tensor& tensor, DType dtype) {
  Tensor result = empty(tensor.shape(), dtype);
  launch(Cast{tensor.dtype(), address_of(tensor), dtype, address_of(result), tensor.numel()});
  return result;
}

void sum_into(const Tensor& out, const Tensor& a, const Tensor& b) {
  RONDO_CHECK(a.shape() == b.shape() && a.shape() == out.shape(),
              "add: the shapes {} and {} differ", to_string(a.shape()), to_string(b.shape()));
  launch(Sum{a.dtype(), address_of(a), address_of(b), b.dtype(), address_of(out), a.numel()});
}

}  // namespace rondo
