#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>

#include "rondo/core/numeric.h"
#include "rondo/core/stream.h"

// The formats in which frozen weights take less memory than in the dtype that devices compute in.

#ifdef __CUDACC__
#define RONDO_ON_BOTH_SIDES __host__ __device__
#else
#define RONDO_ON_BOTH_SIDES
#endif

namespace rondo {

enum class WeightFormat : std::uint8_t { bf16, fp16, nf4, mxfp4 };

/// What each of a four-bit format's codes stands for, before it is scaled. NF4's are torchao's.
constexpr std::array<float, 16> levels_of(WeightFormat format) {
  if (format == WeightFormat::mxfp4)
    return {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return {-1,      -0.6962F, -0.5251F, -0.3949F, -0.2844F, -0.1848F, -0.0911F, 0,
          0.0796F, 0.1609F,  0.2461F,  0.3379F,  0.4407F,  0.5626F,  0.7230F,  1};
}

/// One tensor in four bits. First come its codes, two to a byte with the first in the low half, and
/// then a byte for each block. In MXFP4 that is an exponent. In NF4 (arXiv 2305.14314) it is the
/// block's largest magnitude, less the mean of those, times a factor for each 256 blocks. The mean
/// and the factors follow, in fp32.
struct FourBitTensor {
  static constexpr std::int64_t kBlocksPerFactor = 256;

  WeightFormat format;
  /// Whole blocks.
  std::int64_t elements;

  constexpr std::int64_t block() const { return format == WeightFormat::nf4 ? 64 : 32; }
  constexpr std::int64_t blocks() const { return elements / block(); }
  constexpr std::int64_t scales_offset() const { return elements / 2; }
  constexpr std::int64_t floats_offset() const { return round_up(scales_offset() + blocks(), 16); }
  constexpr std::int64_t bytes() const {
    if (format == WeightFormat::mxfp4) return floats_offset();
    return floats_offset() + round_up(4 * (1 + ceil_div(blocks(), kBlocksPerFactor)), 16);
  }

  RONDO_ON_BOTH_SIDES float scale(const std::uint8_t* data, std::int64_t index) const {
    const std::uint8_t byte = data[scales_offset() + index];
    if (format == WeightFormat::mxfp4)
      return byte == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{byte} << 23);
    const auto* floats = reinterpret_cast<const float*>(data + floats_offset());
    return static_cast<float>(static_cast<std::int8_t>(byte)) /
               floats[1 + index / kBlocksPerFactor] +
           floats[0];
  }
};

/// Supplies `count` elements from `first` on. Several threads call it at once.
using FloatSource = std::function<void(std::int64_t first, std::int64_t count, float* out)>;

/// Fills `tensor.bytes()` of `data`, on the thread pool.
void quantize(const FourBitTensor& tensor, const FloatSource& source, std::uint8_t* data);

/// Which parts of a result, each of `elements`, need not be written: those that lie between equal
/// `offsets`, as an expert with no token does.
struct IdleGroups {
  const std::int32_t* offsets = nullptr;
  std::int64_t elements = 0;

  constexpr bool contain(std::int64_t index) const {
    return offsets != nullptr && offsets[index / elements] == offsets[index / elements + 1];
  }
};

/// Expands `count` elements from `first` on, both whole blocks, of like tensors that follow each
/// other in `data`.
struct Expand {
  FourBitTensor tensor;
  const std::uint8_t* data;
  std::int64_t first, count;
  DType dtype;
  void* out;
  IdleGroups idle = {};

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
