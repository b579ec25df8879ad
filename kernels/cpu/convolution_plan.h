#pragma once

#include <vector>

#include "rondo/kernels/convolution.h"

// A convolution as matrix products that never touch padding.
//
// Each pixel of the *target* (y, or dx in backward) is a row of a product. Its depth is the
// channels of the *source* (x, or dy) under each tap of the kernel. Near an edge, and between the
// strides in backward, some taps have no source pixel. So the target is cut into regions whose
// pixels have the same taps, and each region multiplies by those taps' weights alone. With a 3x3
// kernel that leaves 69% of the arithmetic on images of 4x4, and 11% on images of 1x1.

namespace rondo {

/// Where a pixel's channels start in the target, and those under its first tap in the source.
struct PixelOffsets {
  std::int64_t target, source;
};

/// Consecutive rows of a group's weights [taps * source channels, target channels], and the pieces
/// of the source that a pixel multiplies them by, end to end.
struct DepthRun {
  struct Piece {
    std::int64_t offset, size;
  };

  std::int64_t first, depth;
  std::vector<Piece> pieces;
};

class ConvPlan {
 public:
  /// The weights' gradient uses the plan of the forward pass.
  ConvPlan(const Conv& conv, ConvPass pass);

  struct Region {
    std::size_t down, across;
    std::int64_t pixels;
    /// For each window of the depth.
    std::vector<std::vector<DepthRun>> runs;
  };

  /// The depth is cut into equal windows of at most this.
  static constexpr std::int64_t kMaxWindow = 264;

  /// Finds `count` pixels of a region from `first` on.
  void locate(const Region& region, std::int64_t group, std::int64_t first, std::int64_t count,
              PixelOffsets* out) const;

  std::int64_t groups;
  /// Of a group.
  std::int64_t source_channels, target_channels, depth;
  std::int64_t window, windows;
  std::int64_t source_elements;
  std::vector<Region> regions;
  /// The taps that some region has.
  std::vector<std::int64_t> used_taps;

 private:
  /// The positions along one axis that have the same taps, in pixels.
  struct Band {
    std::vector<std::int64_t> taps;
    std::vector<std::int64_t> tap_offsets;  // in the source, from the first tap
    std::vector<PixelOffsets> positions;
  };

  static std::vector<Band> bands_of(const ConvAxis& axis, bool is_back);
  void add_tap(Region& region, std::int64_t tap, std::int64_t offset) const;

  std::vector<Band> down_, across_;
  std::int64_t source_height_, source_width_, target_height_, target_width_;
};

}  // namespace rondo
