#pragma once

#include "rondo/core/cuda/pack.cuh"
#include "rondo/kernels/select.h"

namespace rondo {

/// 16 bytes of the widest type, and at least four elements.
template <class... T>
constexpr int kGroupSize = std::max(4, kPackSize<T...>);

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// As Pack, but for elements of any width, which it gives as bits.
template <class T, int N>
struct Group {
  static constexpr int kBytes = N * sizeof(T);
  using Bits = std::conditional_t<
      sizeof(T) == 1, std::uint8_t,
      std::conditional_t<sizeof(T) == 2, std::uint16_t,
                         std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>>;
  using Vector =
      std::conditional_t<kBytes == 4, unsigned, std::conditional_t<kBytes == 8, uint2, uint4>>;
  struct Vectors {
    Vector parts[kBytes / sizeof(Vector)];
  };

  std::uint32_t words[kBytes / 4];

  __device__ Bits bits(int i) const {
    if constexpr (sizeof(T) == 8)
      return words[2 * i] | std::uint64_t{words[2 * i + 1]} << 32;
    else
      return static_cast<Bits>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  }

  /// The element must still be zero.
  __device__ void set_bits(int i, Bits value) {
    words[i * sizeof(T) / 4] |= static_cast<std::uint32_t>(value) << (i * sizeof(T) % 4 * 8);
    if constexpr (sizeof(T) == 8) words[2 * i + 1] = value >> 32;
  }

  __device__ auto number(int i) const {
    if constexpr (std::is_same_v<T, __half>)
      return __half2float(__ushort_as_half(bits(i)));
    else if constexpr (kIsHalf<T>)
      return __uint_as_float(std::uint32_t{bits(i)} << 16);
    else
      return std::bit_cast<T>(bits(i));
  }

  template <class From>
  __device__ void set_number(int i, From value) {
    if constexpr (kIsHalf<T>)
      set_bits(i, round_pair<T>(static_cast<float>(value), 0));
    else
      set_bits(i, std::bit_cast<Bits>(ConvertElements::converted<T>(value)));
  }

  /// From `first` on, in a row that starts at `offset` and has `end` elements, `step` apart.
  __device__ static Group load(ElementSource source, std::int64_t offset, std::int64_t step,
                               std::int64_t first, std::int64_t end) {
    const Bits* from = static_cast<const Bits*>(source.data) + offset + first * step;
    Group group{};
    if (source.data == nullptr || step == 0) {
      const Bits value = source.data == nullptr ? static_cast<Bits>(source.bits) : *from;
#pragma unroll
      for (int i = 0; i < N; ++i) group.set_bits(i, value);
    } else if (is_whole(from, end - first)) {
      group = std::bit_cast<Group>(*reinterpret_cast<const Vectors*>(from));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (first + i < end) group.set_bits(i, from[i]);
      }
    }
    return group;
  }

  __device__ void store(void* data, std::int64_t offset, std::int64_t first,
                        std::int64_t end) const {
    Bits* to = static_cast<Bits*>(data) + offset + first;
    if (is_whole(to, end - first)) {
      const auto vectors = std::bit_cast<Vectors>(*this);
#pragma unroll
      for (unsigned i = 0; i < kBytes / sizeof(Vector); ++i)
        __stwb(reinterpret_cast<Vector*>(to) + i, vectors.parts[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (first + i < end) to[i] = bits(i);
    }
  }

  __device__ static bool is_whole(const Bits* place, std::int64_t left) {
    return left >= N && reinterpret_cast<std::uintptr_t>(place) % sizeof(Vector) == 0;
  }
};

}  // namespace rondo
