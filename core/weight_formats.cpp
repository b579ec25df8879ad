#include "rondo/core/weight_formats.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "rondo/core/parallel.h"

namespace rondo {
namespace {

constexpr std::int64_t kBlocksPerPiece = 2048;
constexpr std::int64_t kLargestBlock = 64;

// NaN if any is, so that a damaged weight does not pass for a number.
float largest_magnitude(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<std::int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(largest);
}

// Counts, for each value, the midpoints between rising levels that it lies above.
void count_levels_below(std::span<const float> values, std::span<const float> levels,
                        std::int32_t* codes) {
  std::fill_n(codes, values.size(), 0);
  for (std::size_t level = 1; level < levels.size(); ++level) {
    const float midpoint = (levels[level - 1] + levels[level]) / 2;
    for (std::size_t i = 0; i < values.size(); ++i) codes[i] += values[i] > midpoint ? 1 : 0;
  }
}

// Both use up `values`, and return the block's scale.
float encode_nf4(std::span<float> values, std::int32_t* codes) {
  constexpr std::array kLevels = levels_of(WeightFormat::nf4);
  const float scale = largest_magnitude(values);
  for (float& value : values) value /= scale == 0 ? 1 : scale;
  count_levels_below(values, kLevels, codes);
  return scale;
}

float encode_mxfp4(std::span<float> values, std::int32_t* codes) {
  constexpr std::array kLevels = levels_of(WeightFormat::mxfp4);
  const float scale =
      std::max(0x1p-126F, std::exp2(std::ceil(std::log2(largest_magnitude(values) / kLevels[7]))));
  float magnitudes[kLargestBlock];
  for (std::size_t i = 0; i < values.size(); ++i) magnitudes[i] = std::abs(values[i]) / scale;
  count_levels_below({magnitudes, values.size()}, std::span(kLevels).first(8), codes);
  for (std::size_t i = 0; i < values.size(); ++i) codes[i] += values[i] < 0 ? 8 : 0;
  return scale;
}

void store_nf4_scales(const FourBitTensor& tensor, std::span<float> scales, std::uint8_t* data) {
  constexpr std::int64_t kRun = FourBitTensor::kBlocksPerFactor;
  auto* floats = reinterpret_cast<float*>(data + tensor.floats_offset());
  const float mean = floats[0] = static_cast<float>(
      std::accumulate(scales.begin(), scales.end(), 0.0) / static_cast<double>(scales.size()));
  for (float& scale : scales) scale -= mean;
  for (std::int64_t first = 0; first < tensor.blocks(); first += kRun) {
    const auto run = scales.subspan(first, std::min(kRun, tensor.blocks() - first));
    const float factor = floats[1 + first / kRun] = 128 / largest_magnitude(run);
    for (std::size_t i = 0; i < run.size(); ++i) {
      const float rounded = std::nearbyint(run[i] * factor);
      data[tensor.scales_offset() + first + i] =
          static_cast<std::int8_t>(std::isnan(rounded) ? 0 : std::clamp(rounded, -128.0F, 127.0F));
    }
  }
}

}  // namespace

void quantize(const FourBitTensor& tensor, const FloatSource& source, std::uint8_t* data) {
  const bool is_nf4 = tensor.format == WeightFormat::nf4;
  const std::int64_t size = tensor.block();
  std::vector<float> scales(tensor.blocks());
  parallel_for(tensor.blocks(), kBlocksPerPiece, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values((end - begin) * size);
    source(begin * size, std::ssize(values), values.data());
    std::int32_t codes[kLargestBlock];
    for (std::int64_t block = begin; block < end; ++block) {
      const std::span own = std::span(values).subspan((block - begin) * size, size);
      scales[block] = is_nf4 ? encode_nf4(own, codes) : encode_mxfp4(own, codes);
      for (std::int64_t i = 0; i < size; i += 2)
        data[(block * size + i) / 2] = static_cast<std::uint8_t>(codes[i] | codes[i + 1] << 4);
    }
  });
  if (is_nf4) return store_nf4_scales(tensor, scales, data);
  std::ranges::transform(scales, data + tensor.scales_offset(), [](float scale) {
    return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(scale) >> 23);
  });
}

}  // namespace rondo
