#include "rondo/models/nn.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "rondo/core/check.h"
#include "rondo/kernels/broadcast.h"

namespace rondo::nn {
namespace {

constexpr Initializer kOnes{.mean = 1};

void check_sizes(std::string_view layer, const Shape& sizes) {
  const auto is_size = [](std::int64_t size) {
    return size > 0 && size <= std::numeric_limits<std::int32_t>::max();
  };
  RONDO_CHECK(!sizes.empty() && std::all_of(sizes.begin(), sizes.end(), is_size),
              "{}: sizes go from 1 to 2^31 - 1, but they are {}", layer, to_string(sizes));
}

void check_probability(std::string_view layer, double p) {
  RONDO_CHECK(p >= 0 && p <= 1, "{}: the dropout probability goes from 0 to 1, not {}", layer, p);
}

Initializer uniform_for(std::int64_t fan_in) {
  return {.bound = 1 / std::sqrt(static_cast<float>(fan_in))};
}

}  // namespace

void Sequential::append(std::shared_ptr<const Layer> layer) {
  append(std::to_string(layers_.size()), std::move(layer));
}

void Sequential::append(std::string name, std::shared_ptr<const Layer> layer) {
  RONDO_CHECK(layer != nullptr, "Sequential: layer {} is null", layers_.size());
  layers_.push_back(add_module(std::move(name), std::move(layer)));
}

Value Sequential::forward(const Value& input) const {
  Value value = input;
  for (const auto& layer : layers_) value = layer->forward(value);
  return value;
}

Linear::Linear(std::int64_t in_features, std::int64_t out_features, const LinearOptions& options) {
  check_sizes("Linear", {in_features, out_features});
  const Initializer usual = uniform_for(in_features);
  weight = add_parameter("weight", {out_features, in_features},
                         options.weight_initializer.value_or(usual));
  if (options.bias)
    bias = add_parameter("bias", {out_features}, options.bias_initializer.value_or(usual));
}

Value Linear::forward(const Value& input) const { return linear(input.tensor(), weight, bias); }

Embedding::Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim,
                     const EmbeddingOptions& options) {
  check_sizes("Embedding", {num_embeddings, embedding_dim});
  if (const std::optional<std::int32_t> id = options.padding_idx) {
    RONDO_CHECK(*id >= -num_embeddings && *id < num_embeddings,
                "Embedding: padding_idx is {}, but there are {} rows", *id, num_embeddings);
    padding_id_ = static_cast<std::int32_t>((*id + num_embeddings) % num_embeddings);
  }
  weight = add_parameter("weight", {num_embeddings, embedding_dim},
                         {.stddev = 1, .zero_row = padding_id_});
}

Value Embedding::forward(const Value& input) const {
  return embedding(weight, input.tensor(), padding_id_);
}

Conv2d::Conv2d(std::int64_t in_channels, std::int64_t out_channels, Size2d kernel_size,
               const Conv2dOptions& options)
    : options_{options.stride, options.padding, options.dilation, options.groups} {
  check_sizes("Conv2d", {in_channels, out_channels, kernel_size.height, kernel_size.width});
  const std::int64_t groups = options.groups;
  RONDO_CHECK(groups > 0 && in_channels % groups == 0 && out_channels % groups == 0,
              "Conv2d: {} channels in and {} out do not make {} groups", in_channels, out_channels,
              groups);
  const Shape shape = {out_channels, in_channels / groups, kernel_size.height, kernel_size.width};
  const Initializer usual = uniform_for(numel(shape) / out_channels);
  weight = add_parameter("weight", shape, options.weight_initializer.value_or(usual));
  if (options.bias)
    bias = add_parameter("bias", {out_channels}, options.bias_initializer.value_or(usual));
}

Value Conv2d::forward(const Value& input) const {
  return conv2d(input.tensor(), weight, bias, options_);
}

BatchNorm2d::BatchNorm2d(std::int64_t num_features, const BatchNorm2dOptions& options)
    : options_(options) {
  check_sizes("BatchNorm2d", {num_features});
  if (options.affine) {
    weight = add_parameter("weight", {num_features}, kOnes);
    bias = add_parameter("bias", {num_features}, {});
  }
  if (options.track_running_stats) {
    running_mean = add_buffer("running_mean", Tensor::zeros({num_features}, DType::fp32));
    running_var = add_buffer("running_var", Tensor::from(std::vector<float>(num_features, 1)));
    num_batches_tracked = add_buffer("num_batches_tracked", Tensor::zeros({}, DType::int64));
  }
}

Tensor BatchNorm2d::normalize(const Tensor& x, const Tensor& residual, bool relu) const {
  return batch_norm(x, {running_mean, running_var, num_batches_tracked}, weight, bias,
                    {is_training(), options_.momentum, options_.eps, residual, relu});
}

Value BatchNorm2d::forward(const Value& input) const {
  return normalize(input.tensor(), {}, false);
}

Tensor BatchNorm2d::with_relu(const Tensor& x, const Tensor& residual) const {
  return normalize(x, residual, true);
}

LayerNorm::LayerNorm(Shape normalized_shape, const LayerNormOptions& options)
    : shape_(std::move(normalized_shape)), eps_(options.eps) {
  check_sizes("LayerNorm", shape_);
  if (!options.elementwise_affine) return;
  weight = add_parameter("weight", shape_, kOnes);
  if (options.bias) bias = add_parameter("bias", shape_, {});
}

Value LayerNorm::forward(const Value& input) const {
  return layer_norm(input.tensor(), shape_, weight, bias, eps_);
}

GroupNorm::GroupNorm(std::int64_t num_groups, std::int64_t num_channels,
                     const GroupNormOptions& options)
    : groups_(num_groups), eps_(options.eps) {
  check_sizes("GroupNorm", {num_groups, num_channels});
  RONDO_CHECK(num_channels % num_groups == 0, "GroupNorm: {} channels do not make {} groups",
              num_channels, num_groups);
  if (!options.affine) return;
  weight = add_parameter("weight", {num_channels}, kOnes);
  bias = add_parameter("bias", {num_channels}, {});
}

Value GroupNorm::forward(const Value& input) const {
  return group_norm(input.tensor(), groups_, weight, bias, eps_);
}

RMSNorm::RMSNorm(std::int64_t width, const RMSNormOptions& options)
    : eps_(static_cast<float>(options.eps)) {
  check_sizes("RMSNorm", {width});
  weight = add_parameter("weight", {width}, kOnes);
}

Value RMSNorm::forward(const Value& input) const { return rms_norm(input.tensor(), weight, eps_); }

Dropout::Dropout(double p) : p_(p) { check_probability("Dropout", p); }

Value Dropout::forward(const Value& input) const {
  return is_training() ? dropout(input.tensor(), p_) : input.tensor();
}

MultiheadAttention::MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads,
                                       const MultiheadAttentionOptions& options)
    : heads_(num_heads), options_(options) {
  check_sizes("MultiheadAttention", {embed_dim, num_heads});
  check_probability("MultiheadAttention", options.dropout);
  RONDO_CHECK(embed_dim % num_heads == 0,
              "MultiheadAttention: a width of {} does not make {} heads", embed_dim, num_heads);
  const float xavier = std::sqrt(6 / static_cast<float>(embed_dim + 3 * embed_dim));
  in_proj_weight = add_parameter("in_proj_weight", {3 * embed_dim, embed_dim}, {.bound = xavier});
  if (options.bias) in_proj_bias = add_parameter("in_proj_bias", {3 * embed_dim}, {});
  const LinearOptions of_output{.bias = options.bias, .bias_initializer = Initializer{}};
  out_proj = add_module("out_proj", std::make_shared<Linear>(embed_dim, embed_dim, of_output));
}

void MultiheadAttention::check_input(const Tensor& x) const {
  const std::int64_t width = in_proj_weight.shape()[1];
  RONDO_CHECK(x.rank() == 3 && x.size(2) == width,
              "MultiheadAttention: an input has the shape {}, expected [batch, length, {}]",
              to_string(x.shape()), width);
}

Value MultiheadAttention::forward(const Value& input) const {
  constexpr std::int64_t kLargestFusedHead = 256;
  const Tensor& x = input.tensor();
  check_input(x);
  const std::int64_t size = x.size(2) / heads_;
  const Tensor qkv = linear(x, in_proj_weight, in_proj_bias);
  const bool drops = options_.dropout > 0 && is_training();
  if (!options_.is_causal || drops || size > kLargestFusedHead || x.numel() == 0) {
    const std::vector<Tensor> parts = chunk(qkv, 3, 2);
    return mix(parts[0], parts[1], parts[2], {});
  }

  // Made on the device, since a copy from the host would wait for it.
  const std::int64_t end = x.size(0) * x.size(1) + 1;
  const Tensor offsets = slice(arange(end), 0, 0, end, x.size(1));
  const Heads heads{static_cast<int>(heads_), static_cast<int>(heads_), static_cast<int>(size)};
  const Tensor mixed = attention(flatten(qkv, 0, 1), offsets, x.size(1), heads);
  return (*out_proj)(reshape(mixed, x.shape()));
}

Tensor MultiheadAttention::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& mask) const {
  for (const Tensor* x : {&query, &key, &value}) check_input(*x);
  RONDO_CHECK(key.shape() == value.shape() && key.size(0) == query.size(0),
              "MultiheadAttention: the queries {}, keys {} and values {} do not belong together",
              to_string(query.shape()), to_string(key.shape()), to_string(value.shape()));
  const std::int64_t width = query.size(2);
  if (mask.defined()) {
    check_broadcasts_to("MultiheadAttention", "the mask", mask.shape(),
                        {query.size(0), heads_, query.size(1), key.size(1)});
  }
  const auto project = [&](const Tensor& x, std::int64_t part) {
    const auto rows_of = [&](const Parameter& all) {
      return all.defined() ? slice(all, 0, part * width, (part + 1) * width) : Tensor();
    };
    return linear(x, rows_of(in_proj_weight), rows_of(in_proj_bias));
  };
  const Tensor queries = project(query, 0);
  const Tensor keys = project(key, 1);
  return mix(queries, keys, project(value, 2), mask);
}

Tensor MultiheadAttention::mix(const Tensor& queries, const Tensor& keys, const Tensor& values,
                               const Tensor& mask) const {
  const std::int64_t size = queries.size(2) / heads_;
  const auto in_heads = [&](const Tensor& x) {
    return reshape(x, {x.size(0), x.size(1), heads_, size});
  };
  const Tensor scaled = transpose(in_heads(queries), 1, 2) / std::sqrt(static_cast<double>(size));
  Tensor scores = matmul(scaled, permute(in_heads(keys), {0, 2, 3, 1}));
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  if (options_.is_causal) {
    const Tensor positions = unsqueeze(arange(queries.size(1)), 1);
    scores = masked_fill(scores, arange(keys.size(1)) > positions, kHidden);
  }
  if (mask.defined()) scores = masked_fill(scores, mask, kHidden);
  Tensor weights = softmax(scores, -1);
  if (is_training()) weights = dropout(weights, options_.dropout);
  const Tensor mixed = transpose(matmul(weights, transpose(in_heads(values), 1, 2)), 1, 2);
  return (*out_proj)(reshape(mixed, queries.shape()));
}

Identity::Identity() : Lambda([](const Tensor& x) { return x; }) {}

ReLU::ReLU() : Lambda(relu) {}

LeakyReLU::LeakyReLU(double negative_slope)
    : Lambda([=](const Tensor& x) { return leaky_relu(x, negative_slope); }) {}

GELU::GELU(GeluApproximation approximate)
    : Lambda([=](const Tensor& x) { return gelu(x, approximate); }) {}

SiLU::SiLU() : Lambda(silu) {}

Sigmoid::Sigmoid() : Lambda(sigmoid) {}

Tanh::Tanh() : Lambda(rondo::tanh) {}

Softmax::Softmax(int dim) : Lambda([=](const Tensor& x) { return softmax(x, dim); }) {}

MaxPool2d::MaxPool2d(Size2d kernel_size, const Pool2dOptions& options)
    : Lambda([=](const Tensor& x) { return max_pool2d(x, kernel_size, options); }) {}

AvgPool2d::AvgPool2d(Size2d kernel_size, const Pool2dOptions& options)
    : Lambda([=](const Tensor& x) { return avg_pool2d(x, kernel_size, options); }) {}

AdaptiveAvgPool2d::AdaptiveAvgPool2d(Size2d output_size)
    : Lambda([=](const Tensor& x) { return adaptive_avg_pool2d(x, output_size); }) {}

Flatten::Flatten(int start_dim, int end_dim)
    : Lambda([=](const Tensor& x) { return flatten(x, start_dim, end_dim); }) {}

Permute::Permute(std::vector<int> dims)
    : Lambda([dims = std::move(dims)](const Tensor& x) { return permute(x, dims); }) {}

Tensor CrossEntropyLoss::sum_terms(const Value& output, const Value& labels) const {
  return cross_entropy(output.tensor(), labels.tensor(),
                       {.ignore_index = options_.ignore_index,
                        .reduction = Reduction::sum,
                        .label_smoothing = options_.label_smoothing});
}

Tensor CrossEntropyLoss::count_terms(const Value& labels) const {
  const Tensor& targets = labels.tensor();
  if (!is_floating(targets.dtype()))
    return sum(to_dtype(targets != options_.ignore_index, DType::fp32));
  Shape rows = targets.shape();  // of probabilities
  if (!rows.empty()) rows[rows.size() > 1 ? 1 : 0] = 1;
  return full({}, DType::fp32, static_cast<float>(numel(rows)));
}

}  // namespace rondo::nn
