#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/matmul.h"
#include "rondo/kernels/operands.h"

namespace rondo {

Tensor add_low_rank(const Tensor& y, std::int64_t first_column, const Tensor& low,
                    const Tensor& up) {
  check_floats("add_low_rank", y, {&low, &up});
  const DType dtype = y.dtype();
  const std::int64_t rows = rows_of(y);
  const std::int64_t stride = y.size(-1);
  const std::int64_t width = up.size(0);
  const std::int64_t rank = up.size(-1);
  check_shape("add_low_rank", "low", low, with_width(y, rank));
  RONDO_CHECK(up.rank() == 2 && first_column >= 0 && first_column + width <= stride,
              "add_low_rank: {} does not fit {} from column {} on", to_string(up.shape()),
              to_string(y.shape()), first_column);

  matmul({.dtype = dtype,
          .m = rows,
          .n = width,
          .k = rank,
          .a = {address_of(low), rank},
          .b = {address_of(up), rank, true},
          .c = element_at(address_of(y), dtype, first_column),
          .c_stride = stride,
          .c_dtype = dtype,
          .accumulate = true});
  Tensor sum = detached(y);
  const auto backward = [=](Gradients& gradients) {
    const void* dy = element_at(address_of(gradients.of_output()), dtype, first_column);
    if (gradients.wants(1)) {
      Tensor dlow = empty(low.shape(), dtype);
      matmul({.dtype = dtype,
              .m = rows,
              .n = rank,
              .k = width,
              .a = {dy, stride},
              .b = {address_of(up), rank},
              .c = address_of(dlow),
              .c_stride = rank,
              .c_dtype = dtype});
      gradients.add(1, std::move(dlow));
    }
    if (const Tensor dup = gradients.sink(2, up); dup.defined()) {
      matmul({.dtype = dtype,
              .m = width,
              .n = rank,
              .k = rows,
              .a = {dy, stride, true},
              .b = {address_of(low), rank},
              .c = address_of(dup),
              .c_stride = rank,
              .c_dtype = DType::fp32,
              .accumulate = true});
    }
    gradients.add(0, gradients.of_output());
  };
  record({&y, &low, &up}, {&sum}, backward, Saves::nothing);
  return sum;
}

}  // namespace rondo
