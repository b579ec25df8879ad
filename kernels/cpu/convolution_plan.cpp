#include "rondo/kernels/cpu/convolution_plan.h"

#include <algorithm>

namespace rondo {

std::vector<ConvPlan::Band> ConvPlan::bands_of(const ConvAxis& axis, bool is_back) {
  std::vector<Band> bands;
  Band own;
  for (std::int64_t target = 0; target < (is_back ? axis.in : axis.out()); ++target) {
    own.taps.clear();
    own.tap_offsets.clear();
    std::int64_t first = 0;
    for (std::int64_t tap = 0; tap < axis.taps; ++tap) {
      const std::int64_t at = is_back ? axis.output_of(target, tap) : axis.input_of(target, tap);
      if (at < 0) continue;
      if (own.taps.empty()) first = at;
      own.taps.push_back(tap);
      own.tap_offsets.push_back(at - first);
    }
    auto band = std::find_if(bands.begin(), bands.end(),
                             [&](const Band& other) { return other.taps == own.taps; });
    if (band == bands.end()) band = bands.insert(band, own);
    band->positions.push_back({target, first});
  }
  return bands;
}

ConvPlan::ConvPlan(const Conv& conv, ConvPass pass)
    : groups(conv.groups),
      source_channels(conv.group_in()),
      target_channels(conv.group_out()),
      source_height_(conv.height.in),
      source_width_(conv.width.in),
      target_height_(conv.height.out()),
      target_width_(conv.width.out()) {
  const bool is_back = pass == ConvPass::backward_data;
  if (is_back) {
    std::swap(source_channels, target_channels);
    std::swap(source_height_, target_height_);
    std::swap(source_width_, target_width_);
  }
  source_elements = conv.images * source_height_ * source_width_ * groups * source_channels;
  depth = conv.taps() * source_channels;
  window = round_up(ceil_div(depth, ceil_div(depth, kMaxWindow)), 24);  // whole strips and vectors
  windows = ceil_div(depth, window);
  down_ = bands_of(conv.height, is_back);
  across_ = bands_of(conv.width, is_back);

  for (std::size_t index = 0; index < down_.size() * across_.size(); ++index) {
    Region& region = regions.emplace_back(Region{index / across_.size(), index % across_.size()});
    const Band& down = down_[region.down];
    const Band& across = across_[region.across];
    region.pixels = conv.images * std::ssize(down.positions) * std::ssize(across.positions);
    region.runs.resize(windows);
    for (std::size_t i = 0; i < down.taps.size(); ++i) {
      for (std::size_t j = 0; j < across.taps.size(); ++j) {
        const std::int64_t pixel = down.tap_offsets[i] * source_width_ + across.tap_offsets[j];
        used_taps.push_back(down.taps[i] * conv.width.taps + across.taps[j]);
        add_tap(region, used_taps.back(), pixel * groups * source_channels);
      }
    }
  }
  std::sort(used_taps.begin(), used_taps.end());
  used_taps.erase(std::unique(used_taps.begin(), used_taps.end()), used_taps.end());
}

// Joins what is adjacent, so that a kernel's whole row over a few channels is one copy.
void ConvPlan::add_tap(Region& region, std::int64_t tap, std::int64_t offset) const {
  const std::int64_t end = (tap + 1) * source_channels;
  for (std::int64_t row = tap * source_channels; row < end;) {
    const std::int64_t size = std::min(end - row, window - row % window);
    std::vector<DepthRun>& runs = region.runs[row / window];
    if (runs.empty() || runs.back().first + runs.back().depth != row) runs.push_back({row, 0});
    std::vector<DepthRun::Piece>& pieces = runs.back().pieces;
    if (pieces.empty() || pieces.back().offset + pieces.back().size != offset)
      pieces.push_back({offset, 0});
    pieces.back().size += size;
    runs.back().depth += size;
    row += size;
    offset += size;
  }
}

void ConvPlan::locate(const Region& region, std::int64_t group, std::int64_t first,
                      std::int64_t count, PixelOffsets* out) const {
  const std::vector<PixelOffsets>& down = down_[region.down].positions;
  const std::vector<PixelOffsets>& across = across_[region.across].positions;
  std::size_t column = first % across.size();
  std::size_t row = first / across.size() % down.size();
  std::int64_t image = first / std::ssize(across) / std::ssize(down);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t target =
        (image * target_height_ + down[row].target) * target_width_ + across[column].target;
    const std::int64_t source =
        (image * source_height_ + down[row].source) * source_width_ + across[column].source;
    out[i] = {(target * groups + group) * target_channels,
              (source * groups + group) * source_channels};
    if (++column < across.size()) continue;
    column = 0;
    if (++row < down.size()) continue;
    row = 0;
    ++image;
  }
}

}  // namespace rondo
