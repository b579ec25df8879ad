#include "rondo/kernels/heads.h"

#include "rondo/kernels/operands.h"

namespace rondo {

void check_heads(std::string_view op, const Tensor& qkv, Heads heads) {
  RONDO_CHECK(heads.query > 0 && heads.key_value > 0 && heads.query % heads.key_value == 0,
              "{}: {} query heads cannot share {} key and value heads evenly", op, heads.query,
              heads.key_value);
  RONDO_CHECK(heads.size > 0 && heads.size <= kMaxHeadSize,
              "{}: the head size {} is not between 1 and {}", op, heads.size, kMaxHeadSize);
  check_shape(op, "qkv", qkv, {qkv.size(0), heads.qkv_width()});
}

}  // namespace rondo
