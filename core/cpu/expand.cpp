#include <cstring>

#include "rondo/core/parallel.h"
#include "rondo/core/weight_formats.h"

namespace rondo {
namespace {

constexpr std::int64_t kBlocksPerPiece = 512;
constexpr std::int64_t kLargestBlock = 64;

// One look-up gives both of a byte's levels, and the scaling is then plain vector code.
using LevelPairs = std::array<std::array<float, 2>, 256>;

constexpr LevelPairs pairs_of(WeightFormat format) {
  const std::array levels = levels_of(format);
  LevelPairs pairs{};
  for (int byte = 0; byte < 256; ++byte) pairs[byte] = {levels[byte % 16], levels[byte / 16]};
  return pairs;
}

template <WeightFormat kFormat>
void expand_blocks(const Expand& op, std::int64_t begin, std::int64_t end) {
  static constexpr LevelPairs kPairs = pairs_of(kFormat);
  constexpr std::int64_t kSize = FourBitTensor{kFormat}.block();
  const FourBitTensor tensor{kFormat, op.tensor.elements};
  const std::int64_t start = op.first / kSize + begin;
  const std::uint8_t* data = op.data + start / tensor.blocks() * tensor.bytes();
  std::int64_t own = start % tensor.blocks();
  float buffer[kLargestBlock];
  for (std::int64_t block = begin; block < end; ++block, ++own) {
    if (own == tensor.blocks()) {
      data += tensor.bytes();
      own = 0;
    }
    if (op.idle.contain(block * kSize)) continue;
    void* out = element_at(op.out, op.dtype, block * kSize);
    float* values = op.dtype == DType::fp32 ? static_cast<float*>(out) : buffer;
    const float scale = tensor.scale(data, own);
    const std::uint8_t* codes = data + own * kSize / 2;
    for (std::int64_t i = 0; i < kSize; i += 4) {
      float four[4];
      std::memcpy(four, &kPairs[codes[i / 2]], sizeof kPairs[0]);
      std::memcpy(four + 2, &kPairs[codes[i / 2 + 1]], sizeof kPairs[0]);
      for (int j = 0; j < 4; ++j) values[i + j] = four[j] * scale;
    }
    if (values == buffer) convert(buffer, DType::fp32, out, op.dtype, kSize);
  }
}

}  // namespace

void Expand::cpu() const {
  parallel_for(count / tensor.block(), kBlocksPerPiece, [&](std::int64_t begin, std::int64_t end) {
    tensor.format == WeightFormat::nf4 ? expand_blocks<WeightFormat::nf4>(*this, begin, end)
                                       : expand_blocks<WeightFormat::mxfp4>(*this, begin, end);
  });
}

}  // namespace rondo
