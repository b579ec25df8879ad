#pragma once

#include <cstdint>
#include <vector>

namespace rondo::images {

struct Size {
  int height = 0;
  int width = 0;

  std::int64_t area() const { return std::int64_t{height} * width; }
  friend bool operator==(Size, Size) = default;
};

/// A rectangle of pixels, which may reach outside an image.
struct Window {
  int top = 0;
  int left = 0;
  Size size;
};

/// Rows of 8-bit pixels: grey with one channel, or red, green and blue with three.
struct Image {
  Image() = default;
  /// Black.
  Image(Size extent, int depth) : size(extent), channels(depth), pixels(extent.area() * depth) {}

  std::uint8_t* at(std::int64_t row, std::int64_t column = 0) {
    return pixels.data() + (row * size.width + column) * channels;
  }
  const std::uint8_t* at(std::int64_t row, std::int64_t column = 0) const {
    return pixels.data() + (row * size.width + column) * channels;
  }

  Size size;
  int channels = 0;
  std::vector<std::uint8_t> pixels;
};

// These give Pillow's pixels to the bit, so that a model sees what it would under torchvision.

enum class Interpolation { bilinear, bicubic };

/// What lies outside the image is black.
Image crop(const Image& image, const Window& window);
/// With antialiasing. Only the `part` of the result is computed, which must lie inside it.
Image resize(const Image& image, Size size, Interpolation interpolation, const Window& part);
Image to_grey(Image image);
/// Turns an image upright that has this EXIF orientation. Other values than 2 to 8 change nothing.
Image orient(Image image, int orientation);

}  // namespace rondo::images
