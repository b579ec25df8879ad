// The products of convolution_plan.h, on matmul's tiles.
//
// Forward and backward to the data first put the weights in panels. A task then makes some channels
// of some pixels: for each run of the depth it gathers a few pixels' sources into a band that stays
// in L1, and runs that across the panels, which stay in L2. For the weights' gradient a task owns
// a window of the depth, some channels and a slice of the pixels; the slices are added in order.

#include "rondo/kernels/convolution.h"

#include <algorithm>
#include <array>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/convolution_plan.h"
#include "rondo/kernels/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/convolution.cpp"
#include <hwy/foreach_target.h>

#include "rondo/kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kTilePixels = 144;
constexpr std::int64_t kTileColumns = 128;
constexpr std::int64_t kBandPixels = 2 * kStripRows;
// Room for a vector past a window's end, and an odd number of cache lines.
constexpr std::int64_t kBandStride = 304;
static_assert(kBandStride >= ConvPlan::kMaxWindow + kLanes);
static_assert(Conv::kColumnMultiple % kPanelColumns == 0);
// The depth of a product for the weights' gradient.
constexpr std::int64_t kGradientPixels = 128;
// Weights change their order in squares of so many channels.
constexpr std::int64_t kSquare = std::max<std::int64_t>(kPanelColumns, 16);

// A row of the band for each pixel. Whole vectors are copied: what goes past a piece's end is
// overwritten by the next piece, or never used.
HWY_NOINLINE void gather(const void* source, DType dtype, std::int64_t elements,
                         const DepthRun& run, const PixelOffsets* pixels, std::int64_t count,
                         float* band) {
  const InputRow all(source, dtype, 0, elements);
  for (const auto [offset, size] : run.pieces) {
    for (std::int64_t pixel = 0; pixel < count; ++pixel) {
      const std::int64_t from = pixels[pixel].source + offset;
      float* to = band + pixel * kBandStride;
      if (dtype == DType::fp32 && from + size + kLanes <= elements) {
        const float* floats = static_cast<const float*>(source) + from;
#pragma GCC unroll 4
        for (std::int64_t i = 0; i < size; i += kLanes) store(to + i, load(floats + i));
      } else {
        for (std::int64_t i = 0; i < size; i += kLanes) store(to + i, all.load(from + i));
      }
    }
    band += size;
  }
}

// The strides are constants here, which leaves the innermost loop nothing but its arithmetic.
template <bool kTransposed>
HWY_NOINLINE void multiply_band(TileProduct band) {
  band.a_row_stride = kTransposed ? 1 : kBandStride;
  band.a_column_stride = kTransposed ? kBandStride : 1;
  band.b_stride = kPanelColumns;
  for (; band.rows >= kStripRows; band.rows -= kStripRows) {
    const float* b = band.b;
    for (std::int64_t column = 0; column < band.columns; column += kPanelColumns) {
      multiply_panel<kStripRows>(band, band.a, b, band.c + column);
      b += band.b_panel_stride;
    }
    band.a += kStripRows * band.a_row_stride;
    band.c += kStripRows * band.c_stride;
  }
  if (band.rows > 0) multiply(band);
}

// Into [group, panel, tap, source channel, kPanelColumns].
void pack_weights(const Conv& conv, const ConvPlan& plan, bool is_back, const void* weight) {
  const std::int64_t panels = ceil_div(plan.target_channels, kPanelColumns);
  const std::int64_t taps = conv.taps();
  const std::int64_t stride = kSquare * taps + kRowPadding;
  const std::int64_t source_step = is_back ? stride : taps;
  const std::int64_t target_step = is_back ? taps : stride;
  parallel_for(plan.groups * panels, 1, [&](std::int64_t task, std::int64_t) {
    Scratch scratch(kSquare * stride);
    float* square = scratch.take(kSquare * stride);
    float* panel = static_cast<float*>(conv.workspace) + task * plan.depth * kPanelColumns;
    const std::int64_t target = task % panels * kPanelColumns;
    const std::int64_t targets = std::min(kPanelColumns, plan.target_channels - target);
    if (targets < kPanelColumns) std::fill_n(panel, plan.depth * kPanelColumns, 0.0F);
    for (std::int64_t source = 0; source < plan.source_channels; source += kSquare) {
      const std::int64_t sources = std::min(kSquare, plan.source_channels - source);
      const std::int64_t filter = task / panels * conv.group_out() + (is_back ? source : target);
      widen({weight, conv.dtype, (filter * conv.group_in() + (is_back ? target : source)) * taps,
             conv.group_in() * taps, is_back ? sources : targets,
             (is_back ? targets : sources) * taps},
            square, stride);
      for (const std::int64_t tap : plan.used_taps) {
        for (std::int64_t i = 0; i < sources; ++i) {
          const float* from = square + i * source_step + tap;
          float* to = panel + (tap * plan.source_channels + source + i) * kPanelColumns;
#pragma GCC unroll 8
          for (std::int64_t j = 0; j < targets; ++j) to[j] = from[j * target_step];
        }
      }
    }
  });
}

struct Operands {
  const Conv& conv;
  const ConvPlan& plan;
  const void* source;
  const void* bias;
  void* target;
};

struct Tile {
  const ConvPlan::Region* region;
  std::int64_t first_pixel, pixels;
};

void make_tile(const Operands& op, const Tile& tile, std::int64_t group, std::int64_t column) {
  const ConvPlan& plan = op.plan;
  const DType dtype = op.conv.dtype;
  const auto size = static_cast<std::int64_t>(size_of(dtype));
  const std::int64_t columns = std::min(kTileColumns, plan.target_channels - column);
  const std::int64_t stride = round_up(columns, kSquare);
  Scratch scratch(kBandPixels * kBandStride + tile.pixels * stride);
  float* band = scratch.take(kBandPixels * kBandStride);
  float* sums = scratch.take(tile.pixels * stride);
  std::array<PixelOffsets, kTilePixels> pixels;
  plan.locate(*tile.region, group, tile.first_pixel, tile.pixels, pixels.data());

  const float* panels =
      static_cast<const float*>(op.conv.workspace) +
      (group * round_up(plan.target_channels, kPanelColumns) + column) * plan.depth;
  bool has_sums = false;
  for (const std::vector<DepthRun>& window : tile.region->runs) {
    for (const DepthRun& run : window) {
      for (std::int64_t first = 0; first < tile.pixels; first += kBandPixels) {
        const std::int64_t count = std::min(kBandPixels, tile.pixels - first);
        gather(op.source, dtype, plan.source_elements, run, &pixels[first], count, band);
        // A shallow product would otherwise spend as long waiting for the lines that it writes.
        for (std::int64_t pixel = first; pixel < first + count && !has_sums; ++pixel) {
          const char* row = static_cast<char*>(op.target) + (pixels[pixel].target + column) * size;
          for (std::int64_t i = 0; i < columns * size; i += kLineBytes)
            __builtin_prefetch(row + i, 1, 2);
        }
        multiply_band<false>({.rows = count,
                              .columns = columns,
                              .depth = run.depth,
                              .a = band,
                              .b = panels + run.first * kPanelColumns,
                              .c = sums + first * stride,
                              .c_stride = stride,
                              .accumulate = has_sums,
                              .b_panel_stride = plan.depth * kPanelColumns});
      }
      has_sums = true;
    }
  }

  const InputRow bias(op.bias, dtype, group * plan.target_channels + column, columns);
  for (std::int64_t pixel = 0; pixel < tile.pixels; ++pixel) {
    const OutputRow target(op.target, dtype, pixels[pixel].target + column, columns);
    for (std::int64_t i = 0; i < columns; i += kLanes) {
      const Floats sum = has_sums ? load(sums + pixel * stride + i) : splat(0);
      target.store(i, bias ? sum + bias.load(i) : sum);
    }
  }
}

// Where a task of the weights' gradient leaves its sums: [slice, group, depth, padded columns].
float* gradient_sums(const Conv& conv, const ConvPlan& plan, std::int64_t slice, std::int64_t group,
                     std::int64_t row) {
  const std::int64_t stride = round_up(plan.target_channels, kSquare);
  return static_cast<float*>(conv.workspace) +
         ((slice * plan.groups + group) * plan.depth + row) * stride;
}

void make_gradient_tile(const ConvBackwardWeight& op, const ConvPlan& plan, std::int64_t slice,
                        std::int64_t group, std::int64_t window, std::int64_t column) {
  const auto is_idle = [&](const ConvPlan::Region& region) { return region.runs[window].empty(); };
  if (std::all_of(plan.regions.begin(), plan.regions.end(), is_idle)) return;
  constexpr std::int64_t kPanelStride = kGradientPixels * kPanelColumns + kRowPadding;
  const std::int64_t columns = std::min(kTileColumns, plan.target_channels - column);
  const std::int64_t padded = round_up(columns, kSquare);
  const std::int64_t first_row = window * plan.window;
  const std::int64_t rows = std::min(plan.window, plan.depth - first_row);
  const std::int64_t panels_size = padded / kPanelColumns * kPanelStride;
  Scratch scratch(kGradientPixels * kBandStride + panels_size + rows * padded);
  float* band = scratch.take(kGradientPixels * kBandStride);
  float* panels = scratch.take(panels_size);
  float* sums = scratch.take(rows * padded);
  std::fill_n(sums, rows * padded, 0.0F);

  std::array<PixelOffsets, kGradientPixels> pixels;
  const std::int64_t slices = op.conv.gradient_slices();
  for (const ConvPlan::Region& region : plan.regions) {
    if (is_idle(region)) continue;
    const std::int64_t end = region.pixels * (slice + 1) / slices;
    for (std::int64_t first = region.pixels * slice / slices; first < end;) {
      const std::int64_t count = ceil_div(end - first, ceil_div(end - first, kGradientPixels));
      plan.locate(region, group, first, count, pixels.data());
      first += count;
      for (std::int64_t i = 0; i < count; ++i) {
        widen({op.dy, op.conv.dtype, pixels[i].target + column, op.conv.out_channels, 1, columns},
              panels + i * kPanelColumns, kPanelColumns, kPanelStride);
      }
      for (const DepthRun& run : region.runs[window]) {
        gather(op.x, op.conv.dtype, plan.source_elements, run, pixels.data(), count, band);
        multiply_band<true>({.rows = run.depth,
                             .columns = columns,
                             .depth = count,
                             .a = band,
                             .b = panels,
                             .c = sums + (run.first - first_row) * padded,
                             .c_stride = padded,
                             .accumulate = true,
                             .b_panel_stride = kPanelStride});
      }
    }
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    std::copy_n(sums + row * padded, padded,
                gradient_sums(op.conv, plan, slice, group, first_row + row) + column);
  }
}

// Adds the slices' sums to dweight, for kSquare input channels of a group from `channel` on.
void add_gradient_slices(const ConvBackwardWeight& op, const ConvPlan& plan, std::int64_t group,
                         std::int64_t channel) {
  const std::int64_t taps = op.conv.taps();
  const std::int64_t slices = op.conv.gradient_slices();
  const std::int64_t channels = std::min(kSquare, plan.source_channels - channel);
  const std::int64_t stride = round_up(plan.target_channels, kSquare) + kRowPadding;
  const std::int64_t used = std::ssize(plan.used_taps);
  Scratch scratch(used * channels * stride);
  float* totals = scratch.take(used * channels * stride);
  for (std::int64_t slice = 0; slice < slices; ++slice) {
    for (std::int64_t i = 0; i < used * channels; ++i) {
      const std::int64_t row = plan.used_taps[i / channels] * plan.source_channels + channel;
      const float* sums = gradient_sums(op.conv, plan, slice, group, row + i % channels);
      float* total = totals + i * stride;
      for (std::int64_t j = 0; j < plan.target_channels; j += kLanes)
        store(total + j, slice == 0 ? load(sums + j) : load(total + j) + load(sums + j));
    }
  }
  for (std::int64_t filter = 0; filter < plan.target_channels; ++filter) {
    float* to = op.dweight +
                ((group * plan.target_channels + filter) * plan.source_channels + channel) * taps;
    const float* from = totals + filter;
    for (const std::int64_t tap : plan.used_taps) {
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < channels; ++i, from += stride) to[i * taps + tap] += *from;
    }
  }
}

}  // namespace

void convolve(const Conv& conv, ConvPass pass, const void* source, const void* weight,
              const void* bias, void* target) {
  const ConvPlan plan(conv, pass);
  pack_weights(conv, plan, pass == ConvPass::backward_data, weight);
  std::vector<Tile> tiles;
  for (const ConvPlan::Region& region : plan.regions) {
    const std::int64_t size =
        round_up(ceil_div(region.pixels, ceil_div(region.pixels, kTilePixels)), kStripRows);
    for (std::int64_t first = 0; first < region.pixels; first += size)
      tiles.push_back({&region, first, std::min(size, region.pixels - first)});
  }
  const Operands op{conv, plan, source, bias, target};
  const std::int64_t count = std::ssize(tiles);
  const std::int64_t across = ceil_div(plan.target_channels, kTileColumns);
  parallel_for(plan.groups * across * count, 1, [&](std::int64_t task, std::int64_t) {
    make_tile(op, tiles[task % count], task / count / across, task / count % across * kTileColumns);
  });
}

void convolve_for_weights(const ConvBackwardWeight& op) {
  const ConvPlan plan(op.conv, ConvPass::backward_weight);
  const std::int64_t across = ceil_div(plan.target_channels, kTileColumns);
  const std::int64_t tiles = across * plan.windows;
  parallel_for(
      op.conv.gradient_slices() * plan.groups * tiles, 1, [&](std::int64_t task, std::int64_t) {
        make_gradient_tile(op, plan, task / tiles / plan.groups, task / tiles % plan.groups,
                           task % plan.windows, task % tiles / plan.windows * kTileColumns);
      });
  const std::int64_t squares = ceil_div(plan.source_channels, kSquare);
  parallel_for(plan.groups * squares, 1, [&](std::int64_t task, std::int64_t) {
    add_gradient_slices(op, plan, task / squares, task % squares * kSquare);
  });
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(convolve);
HWY_EXPORT(convolve_for_weights);

void ConvForward::cpu() const {
  HWY_DYNAMIC_DISPATCH(convolve)(conv, ConvPass::forward, x, weight, bias, y);
}

void ConvBackwardData::cpu() const {
  HWY_DYNAMIC_DISPATCH(convolve)(conv, ConvPass::backward_data, dy, weight, nullptr, dx);
}

void ConvBackwardWeight::cpu() const { HWY_DYNAMIC_DISPATCH(convolve_for_weights)(*this); }

}  // namespace rondo
#endif
