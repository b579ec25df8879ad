#include "rondo/tools/images/image.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rondo::images {
namespace {

// Weights are in fixed point. This leaves room for 8 bits of pixel and for a cubic's overshoot.
constexpr int kWeightBits = 22;
constexpr std::int32_t kHalf = 1 << (kWeightBits - 1);

// The source pixels that make up one pixel of the result, along one axis.
struct Taps {
  int first = 0;
  std::vector<std::int32_t> weights;

  int end() const { return first + static_cast<int>(weights.size()); }
};

double weight_at(double distance, Interpolation interpolation) {
  const double x = std::abs(distance);
  if (interpolation == Interpolation::bilinear) return std::max(0.0, 1 - x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;  // Keys' cubic, with a = -0.5
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

// For `count` pixels from `start`, of an axis that goes from `from` pixels to `to`.
std::vector<Taps> taps_of(int from, int to, int start, int count, Interpolation interpolation) {
  const double scale = static_cast<double>(from) / to;
  const double spread = std::max(scale, 1.0);  // when shrinking, a wider filter stops aliasing
  const double reach = (interpolation == Interpolation::bilinear ? 1 : 2) * spread;
  std::vector<Taps> all(count);
  std::vector<double> exact;
  for (Taps& taps : all) {
    const double centre = (start++ + 0.5) * scale;
    taps.first = static_cast<int>(std::max(0L, std::lround(centre - reach)));
    exact.clear();
    for (long i = taps.first; i < std::min<long>(from, std::lround(centre + reach)); ++i)
      exact.push_back(
          weight_at((static_cast<double>(i) - centre + 0.5) * (1 / spread), interpolation));
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact)
      taps.weights.push_back(std::lround(weight / sum * (1 << kWeightBits)));
  }
  return all;
}

std::uint8_t to_byte(std::int32_t sum) { return std::clamp((sum + kHalf) >> kWeightBits, 0, 255); }

template <int kChannels>
void resize_row(const std::uint8_t* row, const std::vector<Taps>& columns, std::uint8_t* out) {
  for (const Taps& taps : columns) {
    std::int32_t sums[kChannels] = {};
    const std::uint8_t* in = row + taps.first * kChannels;
    for (const std::int32_t weight : taps.weights) {
      for (std::int32_t& sum : sums) sum += weight * *in++;
    }
    for (const std::int32_t sum : sums) *out++ = to_byte(sum);
  }
}

// Of `height` rows from `top` on.
Image resize_width(const Image& image, const std::vector<Taps>& columns, int top, int height) {
  Image result({height, static_cast<int>(columns.size())}, image.channels);
  for (int row = 0; row < height; ++row) {
    (image.channels == 1 ? resize_row<1> : resize_row<3>)(image.at(top + row), columns,
                                                          result.at(row));
  }
  return result;
}

// The image begins at the taps' row `top`.
Image resize_height(const Image& image, const std::vector<Taps>& rows, int top) {
  Image result({static_cast<int>(rows.size()), image.size.width}, image.channels);
  std::uint8_t* out = result.at(0);
  std::vector<std::int32_t> sums;
  for (const Taps& taps : rows) {
    sums.assign(image.size.width * image.channels, 0);
    const std::uint8_t* in = image.at(taps.first - top);
    for (const std::int32_t weight : taps.weights) {
      for (std::int32_t& sum : sums) sum += weight * *in++;
    }
    out = std::transform(sums.begin(), sums.end(), out, to_byte);
  }
  return result;
}

}  // namespace

Image crop(const Image& image, const Window& window) {
  Image result(window.size, image.channels);
  const int left = std::max(window.left, 0);
  const int right = std::min(window.left + window.size.width, image.size.width);
  const int bottom = std::min(window.top + window.size.height, image.size.height);
  for (int row = std::max(window.top, 0); row < bottom && left < right; ++row) {
    std::copy(image.at(row, left), image.at(row, right),
              result.at(row - window.top, left - window.left));
  }
  return result;
}

Image resize(const Image& image, Size size, Interpolation interpolation, const Window& part) {
  if (size == image.size) return crop(image, part);
  const std::vector<Taps> columns =
      taps_of(image.size.width, size.width, part.left, part.size.width, interpolation);
  const std::vector<Taps> rows =
      taps_of(image.size.height, size.height, part.top, part.size.height, interpolation);

  // Each pass rounds, so their order shows. This is Pillow 13's.
  const int shrinkage = image.size.height - size.height;
  if (shrinkage > 0 && shrinkage > 2 * (image.size.width - size.width))
    return resize_width(resize_height(image, rows, 0), columns, 0, part.size.height);
  const int top = rows.front().first;
  return resize_height(resize_width(image, columns, top, rows.back().end() - top), rows, top);
}

Image to_grey(Image image) {
  if (image.channels == 1) return image;
  Image grey(image.size, 1);
  const std::uint8_t* rgb = image.at(0);
  for (std::uint8_t& luma : grey.pixels) {  // ITU-R BT.601's weights, in 16 bits
    luma = (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 0x8000) >> 16;
    rgb += 3;
  }
  return grey;
}

Image orient(Image image, int orientation) {
  if (orientation < 2 || orientation > 8) return image;
  const bool transposes = orientation >= 5;
  const bool reverses_rows =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool reverses_columns = orientation <= 3 || orientation >= 7;
  const auto [height, width] = image.size;
  Image result(transposes ? Size{width, height} : image.size, image.channels);
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column) {
      std::copy_n(image.at(reverses_rows ? height - 1 - row : row,
                           reverses_columns ? width - 1 - column : column),
                  image.channels, transposes ? result.at(column, row) : result.at(row, column));
    }
  }
  return result;
}

}  // namespace rondo::images
