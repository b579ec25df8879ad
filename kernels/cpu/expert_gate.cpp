#include "rondo/kernels/expert_gate.h"

#include <cmath>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/expert_gate.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

// A row of gates and their inputs, in halves or alternating, read and written a vector of each at a
// time.
template <class Void>
class GatePairs {
 public:
  HWY_INLINE GatePairs(const ExpertGate& op, Void* data, std::int64_t copy)
      : alternates_(op.is_clamped),
        first_(data, op.dtype, 2 * copy * op.width, alternates_ ? 2 * op.width : op.width),
        second_(data, op.dtype, (2 * copy + 1) * op.width, op.width) {}

  HWY_INLINE void load(std::int64_t i, Floats& gate, Floats& up) const {
    if (!alternates_) {
      gate = first_.load(i);
      up = second_.load(i);
      return;
    }
    float both[2 * kLanes];
    HWY_NAMESPACE::store(both, first_.load(2 * i));
    HWY_NAMESPACE::store(both + kLanes, has_second(i) ? first_.load(2 * i + kLanes) : splat(0));
    hn::LoadInterleaved2(kFloats, both, gate, up);
  }

  HWY_INLINE void store(std::int64_t i, Floats gate, Floats up) const {
    if (!alternates_) {
      first_.store(i, gate);
      second_.store(i, up);
      return;
    }
    float both[2 * kLanes];
    hn::StoreInterleaved2(gate, up, kFloats, both);
    first_.store(2 * i, HWY_NAMESPACE::load(both));
    if (has_second(i)) first_.store(2 * i + kLanes, HWY_NAMESPACE::load(both + kLanes));
  }

 private:
  HWY_INLINE bool has_second(std::int64_t i) const { return 2 * i + kLanes < first_.size(); }

  bool alternates_;
  BasicRow<Void> first_, second_;
};

// The result is gate * opening * up.
struct Factors {
  HWY_INLINE Factors(bool is_clamped, Floats raw_gate, Floats raw_up)
      : gate(raw_gate), up(raw_up), sharp(raw_gate) {
    if (is_clamped) {  // by comparisons, which keep NaN
      const Floats limit = splat(kGateLimit);
      gate = hn::IfThenElse(gate > limit, limit, gate);
      up = hn::IfThenElse(hn::Abs(up) > limit, hn::CopySign(limit, up), up) + splat(1);
      sharp = gate * splat(kGateSharpness);
    }
    opening = sigmoid(sharp);
  }

  Floats gate, up, sharp, opening;
};

}  // namespace

void expert_gate_forward(const ExpertGateForward kernel, std::int64_t begin, std::int64_t end) {
  const ExpertGate& op = kernel.op;
  for (std::int64_t copy = begin; copy < end; ++copy) {
    const GatePairs pairs(op, op.gate_up, copy);
    const OutputRow y(kernel.y, op.dtype, copy * op.width, op.width);
    const Floats weight = splat(op.weights[op.weight_index(copy)]);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      Floats gate;
      Floats up;
      pairs.load(i, gate, up);
      const Factors x(op.is_clamped, gate, up);
      y.store(i, x.gate * x.opening * x.up * weight);
    }
  }
}

void expert_gate_backward(const ExpertGateBackward kernel, std::int64_t begin, std::int64_t end) {
  const ExpertGate& op = kernel.op;
  const Floats limit = splat(op.is_clamped ? kGateLimit : HUGE_VALF);
  for (std::int64_t copy = begin; copy < end; ++copy) {
    const GatePairs pairs(op, op.gate_up, copy);
    const GatePairs dpairs(op, kernel.dgate_up, copy);
    const InputRow dy(kernel.dy, op.dtype, copy * op.width, op.width);
    const Floats weight = splat(op.weights[op.weight_index(copy)]);
    Floats dweight = splat(0);
    for (std::int64_t i = 0; i < op.width; i += kLanes) {
      Floats gate;
      Floats up;
      pairs.load(i, gate, up);
      const Factors x(op.is_clamped, gate, up);
      const Floats passed = dy.load(i) * x.opening;
      dweight = hn::MulAdd(passed * x.gate, x.up, dweight);
      const Floats slope = hn::MulAdd(x.sharp, splat(1) - x.opening, splat(1));
      dpairs.store(i, hn::IfThenZeroElse(gate > limit, passed * weight * x.up * slope),
                   hn::IfThenZeroElse(hn::Abs(up) > limit, passed * weight * x.gate));
    }
    kernel.dweights[op.weight_index(copy)] = sum_of(dweight);
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(expert_gate_forward);
HWY_EXPORT(expert_gate_backward);

void ExpertGateForward::cpu() const {
  parallel_for(op.copies, rows_per_piece(op.width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(expert_gate_forward)(*this, begin, end);
  });
}

void ExpertGateBackward::cpu() const {
  parallel_for(op.copies, rows_per_piece(op.width), [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(expert_gate_backward)(*this, begin, end);
  });
}

}  // namespace rondo
#endif
