// Convolution, normalisation and pooling, at ResNet-18's shapes on images of 224 by 224. There is
// an image for each 64 tokens of the micro-batch.

#include "rondo/kernels/convolution.h"
#include "rondo/kernels/normalization.h"
#include "rondo/kernels/partial_sums.h"
#include "rondo/kernels/pooling.h"
#include "rondo/tools/bench/kernel_cases.h"

namespace rondo::bench {
namespace {

struct ConvShape {
  const char* name;
  std::int64_t side, in, out, taps, stride;
};

constexpr ConvShape kConvs[] = {{"stem", 224, 3, 64, 7, 2},     {"56x64", 56, 64, 64, 3, 1},
                                {"down", 56, 64, 128, 3, 2},    {"shortcut", 56, 64, 128, 1, 2},
                                {"14x256", 14, 256, 256, 3, 1}, {"7x512", 7, 512, 512, 3, 1}};

void add_convolution(Cases& cases, const ConvShape& shape, std::int64_t images, std::int64_t side) {
  const ConvAxis axis{side, shape.taps, shape.stride, shape.taps / 2};
  const Conv sizes{DType::fp32, images, shape.in, shape.out, 1, axis, axis};
  const auto prepare = [sizes](Operands& o, ConvPass pass) {
    Conv conv = sizes;
    conv.dtype = o.dtype;
    conv.workspace_bytes = conv_workspace_bytes(conv, pass);
    conv.workspace = o.workspace<std::uint8_t>(conv.workspace_bytes);
    o.bytes += conv.workspace_bytes;  // or hundreds of sets would each take one
    return conv;
  };
  const std::int64_t x = sizes.in_pixels() * shape.in;
  const std::int64_t y = sizes.out_pixels() * shape.out;
  const std::string name = shape.name;
  cases.push_back({"ConvForward/" + name, [=](Operands& o) {
                     o.time(ConvForward{prepare(o, ConvPass::forward), o.in(x),
                                        o.in(sizes.weights()), nullptr, o.out(y)});
                   }});
  cases.push_back({"ConvBackwardData/" + name, [=](Operands& o) {
                     o.time(ConvBackwardData{prepare(o, ConvPass::backward_data), o.in(y),
                                             o.in(sizes.weights()), o.out(x)});
                   }});
  cases.push_back({"ConvBackwardWeight/" + name, [=](Operands& o) {
                     o.time(ConvBackwardWeight{prepare(o, ConvPass::backward_weight), o.in(x),
                                               o.in(y), o.sums(sizes.weights())});
                   }});
}

void add_channel_norm(Cases& cases, const std::string& name, const ChannelNorm& sizes) {
  const std::int64_t count = sizes.samples * sizes.rows * sizes.channels;
  const auto prepare = [=](Operands& o) {
    ChannelNorm norm = sizes;
    norm.dtype = o.dtype;
    norm.x = o.in(count);
    norm.weight = o.in(norm.channels);
    norm.mean = o.floats_in(norm.samples * norm.channels);
    norm.inverse_std = o.floats_in(norm.samples * norm.channels);
    norm.partials = o.workspace<float>(norm.shares() * norm.share_size());
    return norm;
  };
  cases.push_back({"ChannelNormForward/" + name, [=](Operands& o) {
                     o.time(ChannelNormForward{prepare(o), o.in(sizes.channels), nullptr,
                                               o.out(count), /*relu=*/true, 1e-5});
                   }});
  cases.push_back({"ChannelNormBackward/" + name, [=](Operands& o) {
                     o.time(ChannelNormBackward{prepare(o), o.in(count), o.in(count), o.out(count),
                                                nullptr, o.sums(sizes.channels),
                                                o.sums(sizes.channels),
                                                o.workspace<float>(sizes.share_size())});
                   }});
}

void add_pooling(Cases& cases, const std::string& name, const Pool& sizes) {
  const std::int64_t x = sizes.images * sizes.height.in * sizes.width.in * sizes.channels;
  const std::int64_t y = sizes.images * sizes.height.out * sizes.width.out * sizes.channels;
  const auto prepare = [=](Operands& o, bool is_forward) {
    Pool pool = sizes;
    pool.dtype = o.dtype;
    if (pool.kind == PoolKind::max) pool.winners = is_forward ? o.floats_out(y) : o.floats_in(y);
    return pool;
  };
  cases.push_back({"PoolForward/" + name, [=](Operands& o) {
                     o.time(PoolForward{prepare(o, true), o.in(x), o.out(y)});
                   }});
  cases.push_back({"PoolBackward/" + name, [=](Operands& o) {
                     o.time(PoolBackward{prepare(o, false), o.in(y), o.out(x)});
                   }});
}

}  // namespace

void add_layer_cases(Cases& cases, const Shapes& shapes) {
  constexpr std::int64_t kMostImages = 128;
  const std::int64_t images =
      shapes.name == "tiny" ? 1 : std::min(ceil_div(shapes.tokens, 64), kMostImages);
  const int shrink = shapes.name == "tiny" ? 7 : 1;
  if (Context::current().stream().kind() != DeviceKind::cuda || cudnn_problem().empty()) {
    for (const ConvShape& shape : kConvs)
      add_convolution(cases, shape, images, shape.side / shrink);
  }

  const int side = 56 / shrink;
  add_channel_norm(cases, "batch", {DType::fp32, 1, images * side * side, 64, 64});
  add_channel_norm(cases, "group", {DType::fp32, images, side * side, 64, 8});
  const PoolAxis halving{2 * side, side, 3, 2, 1};
  add_pooling(cases, "max", {DType::fp32, PoolKind::max, images, 64, halving, halving});
  add_pooling(cases, "global", {DType::fp32, PoolKind::mean, images, 512, {7, 1}, {7, 1}});

  const std::int64_t rows = shapes.tokens;
  const std::int64_t width = shapes.hidden;
  cases.push_back({"LayerNormForward", [=](Operands& o) {
                     o.time(LayerNormForward{o.dtype, o.in(rows * width), o.in(width), o.in(width),
                                             o.out(rows * width), o.floats_out(2 * rows), rows,
                                             width, 1e-5F});
                   }});
  cases.push_back({"LayerNormBackward", [=](Operands& o) {
                     o.time(LayerNormBackward{
                         o.dtype, o.in(rows * width), o.in(width), o.floats_in(2 * rows),
                         o.in(rows * width), o.out(rows * width), o.sums(width), o.sums(width),
                         o.workspace<float>(partial_sums(rows) * 2 * width), rows, width});
                   }});
}

}  // namespace rondo::bench
