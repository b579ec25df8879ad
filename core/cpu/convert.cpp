#include <cstring>

#include "rondo/core/numeric.h"

namespace rondo {
namespace {

float load(const void* data, DType dtype, std::int64_t i) {
  if (dtype == DType::fp32) return static_cast<const float*>(data)[i];
  if (dtype == DType::fp16) return static_cast<const _Float16*>(data)[i];
  return join_float({static_cast<const std::uint16_t*>(data)[i], 0});
}

void store(void* data, DType dtype, std::int64_t i, float value) {
  if (dtype == DType::fp32) {
    static_cast<float*>(data)[i] = value;
  } else if (dtype == DType::fp16) {
    static_cast<_Float16*>(data)[i] = static_cast<_Float16>(value);
  } else {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    static_cast<std::uint16_t*>(data)[i] =
        value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

}  // namespace

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, std::int64_t count) {
  if (from_dtype == to_dtype) {
    std::memcpy(to, from, count * size_of(to_dtype));
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) store(to, to_dtype, i, load(from, from_dtype, i));
}

}  // namespace rondo
