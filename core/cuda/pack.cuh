#pragma once

#include <bit>
#include <cstring>
#include <type_traits>

#include "rondo/core/cuda/launch.cuh"

// Threads move memory in packs of up to 16 bytes. A pack that is whole and aligned takes one
// instruction; any other goes element by element. Either way the same thread gets the same
// elements, so a result never depends on where a tensor happens to start.

namespace rondo {

/// Elements in a pack, for a kernel that moves all of these types.
template <class... T>
constexpr int kPackSize = 16 / std::max({sizeof(T)...});

/// Two numbers, rounded to nearest even into one word, the first in its low half.
template <class T>
__device__ std::uint32_t round_pair(float first, float second) {
  std::uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    std::memcpy(&word, &pair, sizeof(word));
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    std::memcpy(&word, &pair, sizeof(word));
  }
  return word;
}

/// N elements as memory holds them. Nothing waits for a load until an element is read, so a thread
/// that loads all its packs first has them in flight together.
template <class T, int N = kPackSize<T>>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int kPerWord = 4 / sizeof(T);
  using Bits = std::conditional_t<kPerWord == 1, std::uint32_t, std::uint16_t>;
  using Vector = std::conditional_t<N / kPerWord == 4, uint4, uint2>;

  std::uint32_t words[N / kPerWord];

  __device__ static Pack rounded(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N / kPerWord; ++i) {
      if constexpr (kPerWord == 1) {
        pack.words[i] = __float_as_uint(values[i]);
      } else {
        pack.words[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return pack;
  }

  /// From `row[first]` on. Elements at or past `row[end]` are not read, and come back as zero.
  __device__ static Pack load(const T* row, std::int64_t first, std::int64_t end) {
    if (is_whole(row, first, end)) {
      return std::bit_cast<Pack>(*reinterpret_cast<const Vector*>(row + first));
    }
    if (first >= end) return {};
    const auto* elements = reinterpret_cast<const Bits*>(row + first);
    const int count = inside(first, end);
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) pack.words[i / kPerWord] |= std::uint32_t{elements[i]} << shift(i);
    }
    return pack;
  }

  /// To `row[first]` on, but not to `row[end]` or past it.
  __device__ void store(T* row, std::int64_t first, std::int64_t end) const {
    if (is_whole(row, first, end)) {
      // A plain assignment gets split into words, some of which the branch below then shares.
      __stwb(reinterpret_cast<Vector*>(row + first), std::bit_cast<Vector>(*this));
      return;
    }
    if (first >= end) return;
    auto* elements = reinterpret_cast<Bits*>(row + first);
    const int count = inside(first, end);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) elements[i] = bits(i);
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(bits(i)));
    } else {  // bf16 is the high half of fp32
      return __uint_as_float(std::uint32_t{bits(i)} << (32 - 8 * sizeof(T)));
    }
  }

  /// How many elements of a pack that starts before `end` lie before it.
  __device__ static int inside(std::int64_t first, std::int64_t end) {
    return end - first >= N ? N : static_cast<int>(end - first);
  }

 private:
  __device__ static bool is_whole(const T* row, std::int64_t first, std::int64_t end) {
    return first + N <= end && reinterpret_cast<std::uintptr_t>(row + first) % sizeof(Pack) == 0;
  }
  __device__ static int shift(int i) { return 16 * (i % kPerWord); }
  __device__ Bits bits(int i) const { return static_cast<Bits>(words[i / kPerWord] >> shift(i)); }
};

/// A row of a matrix behind an untyped pointer, as the kernels' declarations give them.
template <class T>
__device__ const T* row_of(const void* matrix, std::int64_t row, std::int64_t width) {
  return static_cast<const T*>(matrix) + row * width;
}
template <class T>
__device__ T* row_of(void* matrix, std::int64_t row, std::int64_t width) {
  return static_cast<T*>(matrix) + row * width;
}

/// A thread for each pack of a matrix, which finds it with `pack_position`.
template <class T>
Grid grid_of_packs(std::int64_t rows, std::int64_t width) {
  return grid_of_threads(rows * ceil_div(width, kPackSize<T>));
}

struct PackPosition {
  std::int64_t row;  // past the last one for the grid's spare threads
  std::int64_t column;
};

template <class T>
__device__ PackPosition pack_position(std::int64_t width) {
  const std::int64_t packs = ceil_div(width, kPackSize<T>);
  const std::int64_t row = thread_index() / packs;
  return {row, (thread_index() - row * packs) * kPackSize<T>};
}

}  // namespace rondo
