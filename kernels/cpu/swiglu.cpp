#include "rondo/kernels/swiglu.h"

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/swiglu.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

void swiglu_forward(const SwigluForward op, std::int64_t begin, std::int64_t end) {
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow gates(op.gate_up, op.dtype, 2 * row * op.width, op.width);
    const InputRow ups(op.gate_up, op.dtype, (2 * row + 1) * op.width, op.width);
    const OutputRow y(op.y, op.dtype, row * op.width, op.width);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      const Floats gate = gates.load(i);
      y.store(i, gate * ups.load(i) * sigmoid(gate));
    }
  }
}

void swiglu_backward(const SwigluBackward op, std::int64_t begin, std::int64_t end) {
  for (std::int64_t row = begin; row < end; ++row) {
    const InputRow gates(op.gate_up, op.dtype, 2 * row * op.width, op.width);
    const InputRow ups(op.gate_up, op.dtype, (2 * row + 1) * op.width, op.width);
    const InputRow dys(op.dy, op.dtype, row * op.width, op.width);
    const OutputRow dgates(op.dgate_up, op.dtype, 2 * row * op.width, op.width);
    const OutputRow dups(op.dgate_up, op.dtype, (2 * row + 1) * op.width, op.width);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      const Floats gate = gates.load(i);
      const Floats up = ups.load(i);
      const Floats opening = sigmoid(gate);
      const Floats passed = dys.load(i) * opening;
      dgates.store(i, passed * up * hn::MulAdd(gate, splat(1) - opening, splat(1)));
      dups.store(i, passed * gate);
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(swiglu_forward);
HWY_EXPORT(swiglu_backward);

void SwigluForward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(swiglu_forward)(*this, begin, end);
  });
}

void SwigluBackward::cpu() const {
  parallel_for(rows, rows_per_piece(width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(swiglu_backward)(*this, begin, end);
  });
}

}  // namespace rondo
#endif
