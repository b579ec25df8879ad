#include <algorithm>
#include <cmath>
#include <vector>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/cached_attention.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

void attend_one_head(const CachedAttention& op, std::int64_t token, std::int64_t head) {
  const std::int64_t size = op.heads.size;
  const std::int64_t stride = 2 * size * op.heads.key_value;
  const std::int64_t count = std::min(op.positions[token] + 1, op.window);
  const std::int64_t first_key =
      (op.slots[token] + 1 - count) * stride + head / (op.heads.query / op.heads.key_value) * size;
  const InputRow query(op.qkv, op.dtype, token * op.heads.qkv_width() + head * size, size);

  std::vector<float> weights(count + 1, -HUGE_VALF);
  if (op.sinks != nullptr)
    convert(element_at(op.sinks, op.dtype, head), op.dtype, &weights[count], DType::fp32, 1);
  for (std::int64_t key = 0; key < count; ++key) {
    const InputRow row(op.cache, op.dtype, first_key + key * stride, size);
    Floats dot = splat(0);
    for (std::int64_t i = 0; i < size; i += kLanes)
      dot = hn::MulAdd(query.load(i), row.load(i), dot);
    weights[key] = sum_of(dot) * op.scale;
  }
  const float largest = *std::max_element(weights.begin(), weights.end());
  float total = 0;
  for (float& weight : weights) total += weight = std::exp(weight - largest);

  float sums[kMaxHeadSize] = {};
  for (std::int64_t key = 0; key < count; ++key) {
    const InputRow value(op.cache, op.dtype, first_key + key * stride + stride / 2, size);
    for (std::int64_t i = 0; i < size; i += kLanes)
      store(sums + i, hn::MulAdd(splat(weights[key]), value.load(i), load(sums + i)));
  }
  const OutputRow out(op.out, op.dtype, (token * op.heads.query + head) * size, size);
  for (std::int64_t i = 0; i < size; i += kLanes) out.store(i, load(sums + i) / splat(total));
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(attend_one_head);

void CachedAttention::cpu() const {
  parallel_for(tokens * heads.query, 1, [&](std::int64_t index, std::int64_t) {
    HWY_DYNAMIC_DISPATCH(attend_one_head)(*this, index / heads.query, index % heads.query);
  });
}

}  // namespace rondo
#endif
