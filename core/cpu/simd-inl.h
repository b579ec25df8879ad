// Vectors of fp32 over arrays of any compute dtype. Highway includes a "-inl.h" file once for each
// target, hence the guard that toggles.
#if defined(RONDO_CORE_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_CORE_CPU_SIMD_INL_H_
#undef RONDO_CORE_CPU_SIMD_INL_H_
#else
#define RONDO_CORE_CPU_SIMD_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#include "rondo/core/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
using Halves = hn::Vec<hn::Rebind<std::uint16_t, FloatTag>>;

inline constexpr FloatTag kFloats;
inline constexpr hn::Rebind<std::int32_t, FloatTag> kInts;
inline constexpr hn::Rebind<std::uint32_t, FloatTag> kWords;
inline constexpr hn::Rebind<std::uint16_t, FloatTag> kHalves;
inline constexpr std::int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(float* to, Floats values) { hn::StoreU(values, kFloats, to); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kFloats, values)); }

// Drops the low kBits of each word, rounding to nearest even.
template <int kBits>
HWY_INLINE auto shift_right_rounding(hn::Vec<decltype(kWords)> words) {
  const auto odd = hn::ShiftRight<kBits>(words) & hn::Set(kWords, 1);
  const auto below_half = hn::Set(kWords, (1U << (kBits - 1)) - 1);
  return hn::BitCast(kInts, hn::ShiftRight<kBits>(words + below_half + odd));
}

HWY_INLINE Floats from_bf16(Halves halves) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, halves)));
}

// Highway's own conversion truncates.
HWY_INLINE Halves to_bf16(Floats values) {
  const auto rounded = shift_right_rounding<16>(hn::BitCast(kWords, values));
  const auto is_number = hn::RebindMask(kInts, hn::Eq(values, values));
  return hn::DemoteTo(kHalves, hn::IfThenElse(is_number, rounded, hn::Set(kInts, 0x7FC0)));
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

HWY_INLINE Floats from_fp16(Halves halves) {
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), halves));
}

HWY_INLINE Halves to_fp16(Floats values) {
  return hn::BitCast(kHalves, hn::DemoteTo(hn::Rebind<hwy::float16_t, FloatTag>(), values));
}

#else  // Without F16C, Highway's conversions truncate, and know neither infinity nor NaN.

HWY_INLINE Floats from_fp16(Halves halves) {
  const auto bits = hn::PromoteTo(kWords, halves);
  const Floats shifted = hn::BitCast(kFloats, hn::ShiftLeft<13>(bits & hn::Set(kWords, 0x7FFF)));
  const Floats finite = shifted * splat(0x1p112F);  // the exponents' biases differ by 112
  const Floats special = shifted | hn::BitCast(kFloats, hn::Set(kWords, 0x7F800000));
  return hn::CopySignToAbs(hn::IfThenElse(finite < splat(0x1p16F), finite, special),
                           hn::BitCast(kFloats, hn::ShiftLeft<16>(bits)));
}

HWY_INLINE Halves to_fp16(Floats values) {
  const Floats magnitude = hn::Abs(values);
  const auto normal =
      shift_right_rounding<13>(hn::BitCast(kWords, magnitude) - hn::Set(kWords, 112U << 23));
  // Floats just above a half are as far apart as fp16's subnormals, so the addition rounds.
  const auto subnormal =
      hn::BitCast(kInts, magnitude + splat(0.5F)) - hn::BitCast(kInts, splat(0.5F));
  auto bits = hn::IfThenElse(hn::RebindMask(kInts, magnitude < splat(0x1p-14F)), subnormal,
                             hn::Min(normal, hn::Set(kInts, 0x7C00)));
  bits =
      hn::IfThenElse(hn::RebindMask(kInts, hn::Eq(values, values)), bits, hn::Set(kInts, 0x7E00));
  const auto sign = hn::ShiftRight<16>(hn::BitCast(kInts, values)) & hn::Set(kInts, 0x8000);
  return hn::DemoteTo(kHalves, bits | sign);
}

#endif

/// `size` elements of a compute dtype, read and written as fp32 a vector at a time. The last vector
/// may be partial: it reads as padded with zeros, so a loop needs no code for its tail. The dtype
/// is a branch that always goes one way, which spares compiling each kernel three times.
template <class Void>
class BasicRow {
 public:
  /// From element `first` of `data` on. A row of a null array is absent.
  HWY_INLINE BasicRow(Void* data, DType dtype, std::int64_t first, std::int64_t size)
      : dtype_(dtype), size_(size), data_(data != nullptr ? element(data, first) : nullptr) {}

  HWY_INLINE explicit operator bool() const { return data_ != nullptr; }
  HWY_INLINE std::int64_t size() const { return size_; }

  HWY_INLINE Floats load(std::int64_t i) const {
    if (HWY_LIKELY(i + kLanes <= size_)) return load_whole(element(data_, i));
    float padded[kLanes] = {};
    std::memcpy(padded, element(data_, i), (size_ - i) * element_size());
    return load_whole(padded);
  }

  HWY_INLINE void store(std::int64_t i, Floats values) const {
    if (HWY_LIKELY(i + kLanes <= size_)) return store_whole(element(data_, i), values);
    float padded[kLanes];
    store_whole(padded, values);
    std::memcpy(element(data_, i), padded, (size_ - i) * element_size());
  }

 private:
  HWY_INLINE std::int64_t element_size() const { return dtype_ == DType::fp32 ? 4 : 2; }

  HWY_INLINE Void* element(Void* data, std::int64_t i) const {
    return static_cast<char*>(const_cast<void*>(data)) + i * element_size();
  }

  HWY_INLINE Floats load_whole(const void* from) const {
    if (dtype_ == DType::fp32) return hn::LoadU(kFloats, static_cast<const float*>(from));
    const Halves halves = hn::LoadU(kHalves, static_cast<const std::uint16_t*>(from));
    return dtype_ == DType::bf16 ? from_bf16(halves) : from_fp16(halves);
  }

  HWY_INLINE void store_whole(void* to, Floats values) const {
    if (dtype_ == DType::fp32) return hn::StoreU(values, kFloats, static_cast<float*>(to));
    hn::StoreU(dtype_ == DType::bf16 ? to_bf16(values) : to_fp16(values), kHalves,
               static_cast<std::uint16_t*>(to));
  }

  DType dtype_;
  std::int64_t size_;
  Void* data_;
};

using InputRow = BasicRow<const void>;
using OutputRow = BasicRow<void>;

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
