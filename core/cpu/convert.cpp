#include <cstring>

#include "rondo/core/numeric.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/core/cpu/convert.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

void convert_row(const void* from, DType from_dtype, void* to, DType to_dtype, std::int64_t count) {
  const InputRow input(from, from_dtype, 0, count);
  const OutputRow output(to, to_dtype, 0, count);
  for (std::int64_t i = 0; i < count; i += kLanes) output.store(i, input.load(i));
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(convert_row);

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, std::int64_t count) {
  if (from_dtype != to_dtype) {
    HWY_DYNAMIC_DISPATCH(convert_row)(from, from_dtype, to, to_dtype, count);
  } else if (count > 0) {
    std::memcpy(to, from, count * size_of(to_dtype));
  }
}

}  // namespace rondo
#endif
