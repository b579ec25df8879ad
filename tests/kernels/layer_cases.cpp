// The cases of layer_ops.h, with their loops in double precision.

#include <algorithm>
#include <cmath>

#include "rondo/core/autograd.h"
#include "rondo/core/buffer_state.h"
#include "rondo/core/module.h"
#include "rondo/kernels/convolution.h"
#include "rondo/kernels/layer_ops.h"
#include "rondo/tests/kernels/harness.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using Index = std::int64_t;

Tensor optional(const Tensors& inputs, std::size_t i) {
  return i < inputs.size() ? inputs[i] : Tensor();
}

std::vector<double> upstream_of(const Problem& problem, const Array& output) {
  std::vector<double> upstream(output.size());
  for (Index i = 0; i < output.size(); ++i) upstream[i] = problem.upstream(0, i);
  return upstream;
}

// Of element `index` of [batch, height, width, channels].
struct Place {
  Place(const Shape& shape, Index index)
      : image(index / shape[3] / shape[2] / shape[1]),
        row(index / shape[3] / shape[2] % shape[1]),
        column(index / shape[3] % shape[2]),
        channel(index % shape[3]) {}

  Index image, row, column, channel;
};

// x, weight, and perhaps bias
Solution solve_conv(const Problem& problem, const Conv2dOptions& o) {
  const Array& x = problem.inputs[0];
  const Array& w = problem.inputs[1];
  const auto side = [](Index in, Index taps, Index stride, Index padding, Index dilation) {
    return (in + 2 * padding - dilation * (taps - 1) - 1) / stride + 1;
  };
  Solution solution(
      problem, {{x.shape[0],
                 side(x.shape[1], w.shape[2], o.stride.height, o.padding.height, o.dilation.height),
                 side(x.shape[2], w.shape[3], o.stride.width, o.padding.width, o.dilation.width),
                 w.shape[0]}});
  Array& y = solution.outputs[0];
  const std::vector<double> dy = upstream_of(problem, y);
  const Index taps = w.shape[2] * w.shape[3];
  for (Index i = 0; i < y.size(); ++i) {
    const Place out(y.shape, i);
    const Index first_channel = out.channel / (w.shape[0] / o.groups) * w.shape[1];
    for (Index tap = 0; tap < taps; ++tap) {
      const Index row =
          out.row * o.stride.height + tap / w.shape[3] * o.dilation.height - o.padding.height;
      const Index column =
          out.column * o.stride.width + tap % w.shape[3] * o.dilation.width - o.padding.width;
      if (row < 0 || row >= x.shape[1] || column < 0 || column >= x.shape[2]) continue;
      const Index pixel = (out.image * x.shape[1] + row) * x.shape[2] + column;
      for (Index channel = 0; channel < w.shape[1]; ++channel) {
        const Index from = pixel * x.shape[3] + first_channel + channel;
        const Index by = (out.channel * w.shape[1] + channel) * taps + tap;
        y[i] += x[from] * w[by];
        solution.gradients[0][from] += w[by] * dy[i];
        solution.gradients[1][by] += x[from] * dy[i];
      }
    }
    if (problem.inputs.size() < 3) continue;
    y[i] += problem.inputs[2][out.channel];
    solution.gradients[2][out.channel] += dy[i];
  }
  return solution;
}

Case conv_case(const std::string& name, const Shape& x, const Shape& w,
               const Conv2dOptions& options, bool has_bias = false) {
  Case test{
      "conv2d_" + name,
      {{x}, weight(w)},
      [=](const Tensors& in) { return Tensors{conv2d(in[0], in[1], optional(in, 2), options)}; },
      [=](const Problem& problem) { return solve_conv(problem, options); },
      /*inner_roundings=*/1};
  if (has_bias) test.inputs.push_back(weight({w[0]}));
  return test;
}

double running_mean(Index channel) { return 0.125 * static_cast<double>(channel % 5); }
double running_variance(Index channel) { return 0.5 + static_cast<double>(channel % 3); }

// Elements with the same `set_of` are normalised together. The inputs are x, and perhaps weight,
// bias and a residual; a ReLU follows that.
Solution solve_norm(const Problem& problem, const std::function<Index(Index)>& set_of,
                    bool uses_running = false) {
  const std::vector<Array>& in = problem.inputs;
  const Array& x = in[0];
  Solution solution(problem, {x.shape});
  Array& y = solution.outputs[0];
  std::vector<double> dy = upstream_of(problem, y);
  std::vector<std::vector<Index>> sets(x.size());
  for (Index i = 0; i < x.size(); ++i) sets[set_of(i)].push_back(i);
  for (const std::vector<Index>& set : sets) {
    if (set.empty()) continue;
    const double share = 1.0 / static_cast<double>(set.size());
    Real mean;
    double variance = 0;
    for (const Index i : set) mean += x[i] * share;
    for (const Index i : set) variance += std::pow(x[i].value - mean.value, 2) * share;
    if (uses_running) {
      mean = running_mean(set_of(set[0]));
      variance = running_variance(set_of(set[0]));
    }
    const double scale = 1 / std::sqrt(variance + 1e-5);
    const auto normed = [&](Index i) { return (x[i] - mean) * scale; };
    const auto weight_of = [&](Index i) {
      return in.size() > 1 ? in[1][i % in[1].size()] : Real(1);
    };
    Real offset;
    Real slope;
    for (const Index i : set) {
      y[i] = normed(i) * weight_of(i);
      if (in.size() > 2) y[i] += in[2][i % in[2].size()];
      if (in.size() > 3) {
        y[i] += in[3][i];
        if (y[i].value <= 0) y[i].value = dy[i] = 0;
        solution.gradients[3][i] = dy[i];
      }
      if (in.size() > 1) solution.gradients[1][i % in[1].size()] += normed(i) * dy[i];
      if (in.size() > 2) solution.gradients[2][i % in[2].size()] += dy[i];
      if (uses_running) continue;
      offset += weight_of(i) * dy[i] * share;
      slope += weight_of(i) * dy[i] * normed(i) * share;
    }
    for (const Index i : set)
      solution.gradients[0][i] = (weight_of(i) * dy[i] - offset - normed(i) * slope) * scale;
  }
  return solution;
}

std::vector<Input> norm_inputs(const Shape& x, const Shape& of_weight, std::size_t count) {
  std::vector<Input> inputs = {{x}, weight(of_weight), weight(of_weight), {x}};
  inputs.resize(count);
  return inputs;
}

Case batch_norm_case(const std::string& name, const Shape& x, std::size_t inputs) {
  return {"batch_norm_" + name, norm_inputs(x, {x.back()}, inputs),
          [](const Tensors& in) {
            return Tensors{batch_norm(in[0], {}, optional(in, 1), optional(in, 2),
                                      {.residual = optional(in, 3), .relu = in.size() > 3})};
          },
          [=](const Problem& problem) {
            return solve_norm(problem, [&](Index i) { return i % x.back(); });
          }};
}

// As a frozen batch norm runs in a pass that trains.
Tensor normalize_with_running(const Tensors& in) {
  struct Statistics : Module {
    using Module::add_buffer;
  } module;
  PassState pass;
  const auto bound = [&](double (*value_of)(Index)) {
    std::vector<float> values(in[0].size(-1));
    for (Index i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(value_of(i));
    Buffer buffer = module.add_buffer("statistic", Tensor::from(values));
    pass.buffers.push_back({&state_of(buffer), upload(Tensor::from(values))});
    return buffer;
  };
  const Context& outer = Context::current();
  Context::Options options = outer.options();
  options.pass = &pass;
  const Context context(outer.stream(), outer.allocator(), options);
  return batch_norm(in[0], {bound(running_mean), bound(running_variance)}, in[1], in[2],
                    {.training = false, .residual = in[3], .relu = true});
}

Case running_batch_norm_case(const Shape& x) {
  return {"batch_norm_running", norm_inputs(x, {x.back()}, 4),
          [](const Tensors& in) { return Tensors{normalize_with_running(in)}; },
          [=](const Problem& problem) {
            return solve_norm(
                problem, [&](Index i) { return i % x.back(); }, true);
          }};
}

Case group_norm_case(const std::string& name, const Shape& x, Index groups, std::size_t inputs) {
  return {"group_norm_" + name, norm_inputs(x, {x.back()}, inputs),
          [=](const Tensors& in) {
            return Tensors{group_norm(in[0], groups, optional(in, 1), optional(in, 2))};
          },
          [=](const Problem& problem) {
            const Index sample = numel(x) / x[0];
            return solve_norm(problem, [&](Index i) {
              return i / sample * groups + i % x.back() / (x.back() / groups);
            });
          }};
}

Case layer_norm_case(const std::string& name, const Shape& x, const Shape& normalized,
                     std::size_t inputs) {
  return {"layer_norm_" + name, norm_inputs(x, normalized, inputs),
          [=](const Tensors& in) {
            return Tensors{layer_norm(in[0], normalized, optional(in, 1), optional(in, 2))};
          },
          [=](const Problem& problem) {
            return solve_norm(problem, [width = numel(normalized)](Index i) { return i / width; });
          }};
}

// For each output along an axis, its inputs from `first` up to `second`, with the padding.
using Windows = std::vector<std::pair<Index, Index>>;

Windows even_windows(Index in, Index size, Index stride, Index padding) {
  Windows windows;
  for (Index first = -padding; first + size <= in + padding; first += stride)
    windows.emplace_back(first, first + size);
  return windows;
}

Windows adaptive_windows(Index in, Index out) {
  Windows windows;
  const auto edge = [&](Index i) { return static_cast<double>(i * in) / static_cast<double>(out); };
  for (Index i = 0; i < out; ++i) windows.emplace_back(std::floor(edge(i)), std::ceil(edge(i + 1)));
  return windows;
}

Solution solve_pool(const Problem& problem, const Windows& down, const Windows& across, bool is_max,
                    bool counts_padding) {
  const Array& x = problem.inputs[0];
  Solution solution(problem, {{x.shape[0], std::ssize(down), std::ssize(across), x.shape[3]}});
  Array& y = solution.outputs[0];
  for (Index i = 0; i < y.size(); ++i) {
    const Place out(y.shape, i);
    std::vector<Index> inside;
    double count = 0;
    for (Index row = down[out.row].first; row < down[out.row].second; ++row) {
      for (Index column = across[out.column].first; column < across[out.column].second; ++column) {
        ++count;
        if (row < 0 || row >= x.shape[1] || column < 0 || column >= x.shape[2]) continue;
        inside.push_back(((out.image * x.shape[1] + row) * x.shape[2] + column) * x.shape[3] +
                         out.channel);
      }
    }
    const auto is_less = [&](Index a, Index b) { return x[a].value < x[b].value; };
    if (is_max) inside = {*std::max_element(inside.begin(), inside.end(), is_less)};
    if (!counts_padding) count = static_cast<double>(inside.size());
    for (const Index from : inside) {
      y[i] += x[from] * (1 / count);
      solution.gradients[0][from] += problem.upstream(0, i) / count;
    }
  }
  return solution;
}

Case pool_case(const std::string& name, bool is_max, const Shape& x, Size2d size,
               const Pool2dOptions& options) {
  const Size2d stride = options.stride.height > 0 ? options.stride : size;
  return {(is_max ? "max_pool2d_" : "avg_pool2d_") + name,
          {{x}},
          [=](const Tensors& in) {
            return Tensors{(is_max ? max_pool2d : avg_pool2d)(in[0], size, options)};
          },
          [=](const Problem& problem) {
            return solve_pool(
                problem, even_windows(x[1], size.height, stride.height, options.padding.height),
                even_windows(x[2], size.width, stride.width, options.padding.width), is_max,
                !is_max && options.count_include_pad);
          }};
}

Case adaptive_case(const std::string& name, const Shape& x, Size2d out) {
  return {"adaptive_avg_pool2d_" + name,
          {{x}},
          [=](const Tensors& in) { return Tensors{adaptive_avg_pool2d(in[0], out)}; },
          [=](const Problem& problem) {
            return solve_pool(problem, adaptive_windows(x[1], out.height),
                              adaptive_windows(x[2], out.width), false, false);
          }};
}

Case cpu_only(Case large) {
  large.cpu_only = true;
  return large;
}

class LayerOps : public InContext {};

Tensor on_device(const std::vector<float>& values, Shape shape) {
  return upload(Tensor::from(values, std::move(shape)));
}

// A GPU then leaves cuDNN out, as it does for a shape that cuDNN has no algorithm for.
TEST_P(LayerOps, ConvolvesViewsAtOddAddresses) {
  if (on_cuda() && !cudnn_problem().empty()) {
    const Tensor one = on_device({1}, {1, 1, 1, 1});
    EXPECT_EQ(error_of([&] { conv2d(one, one); }), cudnn_problem());
    GTEST_SKIP() << cudnn_problem();
  }
  const Conv2dOptions options{.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2};
  const Case test = conv_case("odd", {2, 7, 6, 6}, {10, 3, 3, 2}, options, true);
  for (const DType dtype : kDtypes) {
    const Problem problem = make_problem(test, dtype);
    const Solution expected = test.solve(problem);
    const auto moved = [&](const Tensor& tensor) {
      Tensor odd = view(empty({tensor.numel() + 1}, dtype), 1, tensor.shape());
      copy_into(odd, tensor, Context::current().stream());
      return odd;
    };
    const Tensor x = as_leaf(moved(to_tensor(problem.inputs[0], dtype)));
    const Tensor w = as_leaf(to_tensor(problem.inputs[1], dtype));
    const Tensor y = conv2d(x, w, to_tensor(problem.inputs[2], dtype), options);
    Array dy(y.shape());
    for (Index i = 0; i < dy.size(); ++i) dy[i] = problem.upstream(0, i);
    add_gradient(y, moved(to_tensor(dy, dtype)));
    tape().backward();
    EXPECT_TRUE(is_close(y, expected.outputs[0], {dtype}));
    EXPECT_TRUE(is_close(take_gradient(x), expected.gradients[0], {dtype}));
    EXPECT_TRUE(is_close(take_gradient(w), expected.gradients[1], {dtype}));
  }
}

TEST_P(LayerOps, NormsKeepASmallVarianceBesideALargeMean) {
  const std::vector<float> values = {100001, 99999, 100001, 99999};
  const Tensor results[] = {batch_norm(on_device(values, {4, 1}), {}, {}, {}, {.eps = 0}),
                            group_norm(on_device(values, {1, 2, 2}), 1, {}, {}, 0),
                            layer_norm(on_device(values, {4}), {4}, {}, {}, 0)};
  for (const Tensor& y : results) EXPECT_EQ(floats_of(y), (std::vector<float>{1, -1, 1, -1}));
}

// A sequence's first token is often far larger than the others.
TEST_P(LayerOps, NormsKeepTheirDigitsWhereverAnOutlierIs) {
  constexpr Index kRows = 20200;
  for (const Index outlier : {Index{0}, kRows * 52 / 101}) {
    std::vector<float> values(kRows);
    for (Index i = 0; i < kRows; ++i) values[i] = i == outlier ? 9876.5F : std::sin(1.0F * i);
    double mean = 0;
    double variance = 0;
    for (const double value : values) mean += value / kRows;
    for (const double value : values) variance += (value - mean) * (value - mean) / kRows;
    const double expected = (values[outlier] - mean) / std::sqrt(variance + 1e-5);
    const Tensor y = group_norm(on_device(values, {1, kRows, 1}), 1);
    EXPECT_NEAR(floats_of(y)[outlier], expected, 1e-5 * expected) << outlier;
  }
}

TEST_P(LayerOps, MaxPoolingTakesTheFirstOfTiesAndKeepsNaN) {
  const float low = -INFINITY;
  const Tensor x = as_leaf(on_device({3, 3, NAN, 5, low, low}, {1, 1, 6, 1}));
  const Tensor y = max_pool2d(x, {1, 2});
  add_gradient(y, on_device({1, 2, 4}, y.shape()));
  tape().backward();
  const std::vector<float> values = floats_of(y);
  EXPECT_TRUE(values[0] == 3 && std::isnan(values[1]) && values[2] == low);
  EXPECT_EQ(floats_of(take_gradient(x)), (std::vector<float>{1, 0, 2, 0, 4, 0}));
}

TEST_P(LayerOps, NameWhatIsWrong) {
  const auto of = [](Shape shape) { return empty(std::move(shape), DType::fp32); };
  const Tensor x = of({2, 5, 5, 4});
  const Tensor w = of({6, 4, 3, 3});
  const std::pair<std::function<void()>, std::string> mistakes[] = {
      {[&] {
         conv2d(of({2, 4, 5, 5}), w);
       },
       "Use permute(x, {0, 2, 3, 1})"},
      {[&] {
         conv2d(of({5, 5, 4}), w);
       },
       "conv2d: x has the shape [5, 5, 4] and weight [6, 4, 3, 3]"},
      {[&] { conv2d(x, {}); }, "weight is missing"},
      {[&] { conv2d(x, w, of({4})); }, "bias has the shape [4], expected [6]"},
      {[&] { conv2d(x, w, {}, {.groups = 4}); }, "6 filters do not make 4 groups"},
      {[&] { conv2d(x, w, {}, {.stride = 0}); }, "but they are 0, 1 and 0"},
      {[&] { conv2d(x, w, {}, {.dilation = 3}); }, "the kernel spans 7 pixels"},
      {[&] { batch_norm(x, {}, of({5})); },
       "[2, 5, 5, 4], with its channels last, but weight has [5]"},
      {[&] {
         batch_norm(of({1, 1, 1, 4}), {});
       },
       "larger micro-batches"},
      {[&] { batch_norm(x, {}, {}, {}, {.momentum = 2}); }, "momentum"},
      {[&] { batch_norm(x, {}, {}, {}, {.residual = w}); }, "residual has the shape"},
      {[&] { group_norm(x, 3); }, "4 channels do not make 3 groups"},
      {[&] {
         layer_norm(x, {4, 5});
       },
       "[2, 5, 5, 4], which does not end in [4, 5]"},
      {[&] { layer_norm(x, {4}, {}, {}, -1); }, "eps"},
      {[&] { max_pool2d(x, 6); }, "max_pool2d: x has the shape [2, 5, 5, 4], too small"},
      {[&] { avg_pool2d(x, 2, {.padding = 2}); }, "half the kernel's size"},
      {[&] { avg_pool2d(x, 0); }, "go from 1"},
      {[&] { adaptive_avg_pool2d(x, 0); }, "go from 1"}};
  for (const auto& [mistake, words] : mistakes) {
    const std::string message = error_of(mistake);
    EXPECT_NE(message.find(words), std::string::npos) << message;
  }
}

INSTANTIATE_ON_EACH_DEVICE(LayerOps);

}  // namespace

std::vector<Case> layer_cases() {
  return {
      conv_case("no_images", {0, 4, 4, 2}, {3, 2, 3, 3}, {}, true),
      conv_case("stem", {2, 13, 11, 3}, {8, 3, 7, 7}, {.stride = 2, .padding = 3}),
      conv_case("same", {2, 5, 6, 16}, {24, 16, 3, 3}, {.padding = 1}, true),
      conv_case("shortcut", {3, 5, 4, 8}, {17, 8, 1, 1}, {.stride = 2}),
      conv_case("one_pixel", {7, 1, 1, 35}, {19, 35, 3, 3}, {.padding = 1}),
      conv_case("padding_alone", {1, 2, 3, 2}, {3, 2, 1, 2}, {.padding = {2, 3}}, true),
      conv_case("dilated_groups", {2, 9, 7, 6}, {10, 3, 3, 2},
                {.stride = {3, 1}, .padding = {2, 0}, .dilation = {2, 3}, .groups = 2}, true),
      conv_case("depthwise", {2, 6, 6, 5}, {5, 1, 3, 3}, {.stride = 2, .padding = 1, .groups = 5}),
      cpu_only(conv_case("many_channels", {1, 2, 3, 141}, {133, 141, 2, 2}, {.padding = {1, 0}})),
      cpu_only(conv_case("many_pixels", {3, 25, 23, 2}, {3, 2, 3, 3}, {.padding = 1})),

      batch_norm_case("no_rows", {0, 3, 3, 4}, 3),
      batch_norm_case("plain", {9, 5}, 1),
      batch_norm_case("odd", {3, 5, 3, 19}, 3),
      batch_norm_case("residual_relu", {2, 4, 4, 16}, 4),
      batch_norm_case("shares_and_strips", {70, 264}, 4),
      running_batch_norm_case({5, 3, 3, 11}),
      group_norm_case("odd", {3, 5, 3, 21}, 3, 3),
      group_norm_case("one_group", {4, 10}, 1, 1),
      group_norm_case("shares", {2, 67, 128}, 32, 2),
      layer_norm_case("no_rows", {0, 8}, {8}, 3),
      layer_norm_case("plain", {3, 4, 5}, {4, 5}, 1),
      layer_norm_case("odd", {70, 75}, {75}, 3),
      layer_norm_case("wider_than_a_block", {9, 4101}, {4101}, 2),

      pool_case("no_images", true, {0, 4, 4, 2}, 2, {}),
      pool_case("small", true, {1, 4, 3, 2}, 2, {.stride = 1}),
      pool_case("overlapping", true, {2, 9, 8, 19}, 3, {.stride = 2, .padding = 1}),
      pool_case("with_gaps", true, {1, 8, 41, 32}, {2, 1}, {.stride = {3, 1}}),
      pool_case("counted_padding", false, {2, 7, 6, 16}, {3, 2}, {.stride = 2, .padding = 1}),
      pool_case("uncounted_padding", false, {2, 5, 6, 3}, 3,
                {.stride = 1, .padding = 1, .count_include_pad = false}),
      adaptive_case("global", {3, 7, 7, 24}, 1),
      adaptive_case("uneven", {2, 10, 3, 5}, {4, 7}),
  };
}

}  // namespace rondo::test
