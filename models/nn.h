#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rondo/core/module.h"
#include "rondo/kernels/layer_ops.h"
#include "rondo/kernels/mean_loss.h"
#include "rondo/kernels/ops.h"

// The layers of torch.nn, with its defaults, its first weights, and its names and shapes of
// parameters. Each takes and returns a tensor. Images are [batch, height, width, channels].

namespace rondo::nn {

/// Layers in a row, named "0", "1" and so on:
///
///     const nn::Sequential net(nn::Linear(4, 8), nn::ReLU(), nn::Linear(8, 2));
///     initialize(net.children(), DType::fp32, seed);
///     Pipeline pipeline(runtime, net.layers());
class Sequential : public Layer {
 public:
  template <std::derived_from<Layer>... L>
  explicit Sequential(L... layers) {
    (append(std::move(layers)), ...);
  }

  template <std::derived_from<Layer> L>
  void append(L layer) {
    append(std::make_shared<const L>(std::move(layer)));
  }
  void append(std::shared_ptr<const Layer> layer);
  /// Under a name of its own. An empty name adds no prefix to the layer's parameters.
  void append(std::string name, std::shared_ptr<const Layer> layer);
  template <std::derived_from<Layer> L>
  void append(std::string name, L layer) {
    append(std::move(name), std::make_shared<const L>(std::move(layer)));
  }

  /// For a Pipeline, which then schedules each of them.
  const Layers& layers() const { return layers_; }
  /// The same, for `initialize` and Eager.
  Modules children() const { return {layers_.begin(), layers_.end()}; }

  Value forward(const Value& input) const override;

 private:
  Layers layers_;
};

struct LinearOptions {
  bool bias = true;
  /// In place of PyTorch's, which is uniform within 1 / sqrt(inputs of a unit) for both.
  std::optional<Initializer> weight_initializer = {};
  std::optional<Initializer> bias_initializer = {};
};

class Linear : public Layer {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, const LinearOptions& options = {});
  Value forward(const Value& input) const override;

  Parameter weight, bias;
};

struct EmbeddingOptions {
  /// A row that starts as zeros and gets no gradient. A negative one counts from the last.
  std::optional<std::int32_t> padding_idx = {};
};

/// Takes int32 ids.
class Embedding : public Layer {
 public:
  Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim,
            const EmbeddingOptions& options = {});
  Value forward(const Value& input) const override;

  Parameter weight;

 private:
  std::int32_t padding_id_ = -1;
};

struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
  /// As in LinearOptions.
  std::optional<Initializer> weight_initializer = {};
  std::optional<Initializer> bias_initializer = {};
};

class Conv2d : public Layer {
 public:
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, Size2d kernel_size,
         const Conv2dOptions& options = {});
  Value forward(const Value& input) const override;

  Parameter weight, bias;

 private:
  rondo::Conv2dOptions options_;
};

struct BatchNorm2dOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;
  bool track_running_stats = true;
};

/// Each micro-batch is normalised by itself. It takes any [batch, ..., channels], and so also does
/// BatchNorm1d's work.
class BatchNorm2d : public Layer {
 public:
  explicit BatchNorm2d(std::int64_t num_features, const BatchNorm2dOptions& options = {});
  Value forward(const Value& input) const override;
  /// relu((*this)(x) + residual), in the same passes over memory. The residual may be left out.
  Tensor with_relu(const Tensor& x, const Tensor& residual = {}) const;

  Parameter weight, bias;
  Buffer running_mean, running_var, num_batches_tracked;

 private:
  Tensor normalize(const Tensor& x, const Tensor& residual, bool relu) const;

  BatchNorm2dOptions options_;
};

struct LayerNormOptions {
  double eps = 1e-5;
  bool elementwise_affine = true;
  bool bias = true;
};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(Shape normalized_shape, const LayerNormOptions& options = {});
  explicit LayerNorm(std::int64_t width, const LayerNormOptions& options = {})
      : LayerNorm(Shape{width}, options) {}
  Value forward(const Value& input) const override;

  Parameter weight, bias;

 private:
  Shape shape_;
  double eps_;
};

struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;
};

class GroupNorm : public Layer {
 public:
  GroupNorm(std::int64_t num_groups, std::int64_t num_channels,
            const GroupNormOptions& options = {});
  Value forward(const Value& input) const override;

  Parameter weight, bias;

 private:
  std::int64_t groups_;
  double eps_;
};

struct RMSNormOptions {
  /// fp32's epsilon.
  double eps = 0x1p-23;
};

class RMSNorm : public Layer {
 public:
  explicit RMSNorm(std::int64_t width, const RMSNormOptions& options = {});
  Value forward(const Value& input) const override;

  Parameter weight;

 private:
  float eps_;
};

class Dropout : public Layer {
 public:
  explicit Dropout(double p = 0.5);
  Value forward(const Value& input) const override;

 private:
  double p_;
};

struct MultiheadAttentionOptions {
  /// Of the attention weights.
  double dropout = 0;
  bool bias = true;
  /// A query sees no key that comes after its own position.
  bool is_causal = false;
};

/// On [batch, length, embed_dim], as with PyTorch's `batch_first`.
class MultiheadAttention : public Layer {
 public:
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads,
                     const MultiheadAttentionOptions& options = {});
  /// Self-attention. If it is causal and drops nothing, no matrix of scores is ever stored.
  Value forward(const Value& input) const override;
  /// `mask` is true where a query may not see a key, and broadcasts to [batch, heads, queries,
  /// keys].
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                const Tensor& mask = {}) const;

  Parameter in_proj_weight, in_proj_bias;
  std::shared_ptr<const Linear> out_proj;

 private:
  void check_input(const Tensor& x) const;
  /// Of projected inputs.
  Tensor mix(const Tensor& queries, const Tensor& keys, const Tensor& values,
             const Tensor& mask) const;

  std::int64_t heads_;
  MultiheadAttentionOptions options_;
};

/// Any function of ops as a layer. Several threads call it at once.
class Lambda : public Layer {
 public:
  explicit Lambda(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}
  Value forward(const Value& input) const override { return function_(input.tensor()); }

 private:
  std::function<Tensor(const Tensor&)> function_;
};

// clang-format off
struct Identity : Lambda { Identity(); };
struct ReLU : Lambda { ReLU(); };
struct LeakyReLU : Lambda { explicit LeakyReLU(double negative_slope = 0.01); };
struct GELU : Lambda { explicit GELU(GeluApproximation approximate = GeluApproximation::none); };
struct SiLU : Lambda { SiLU(); };
struct Sigmoid : Lambda { Sigmoid(); };
struct Tanh : Lambda { Tanh(); };
struct Softmax : Lambda { explicit Softmax(int dim); };

struct MaxPool2d : Lambda { explicit MaxPool2d(Size2d kernel_size, const Pool2dOptions& = {}); };
struct AvgPool2d : Lambda { explicit AvgPool2d(Size2d kernel_size, const Pool2dOptions& = {}); };
struct AdaptiveAvgPool2d : Lambda { explicit AdaptiveAvgPool2d(Size2d output_size); };

/// An image flattens with its channels last. For PyTorch's order, put Permute({0, 3, 1, 2}) first.
struct Flatten : Lambda { explicit Flatten(int start_dim = 1, int end_dim = -1); };
struct Permute : Lambda { explicit Permute(std::vector<int> dims); };
// clang-format on

struct CrossEntropyLossOptions {
  std::int32_t ignore_index = -100;
  double label_smoothing = 0;
};

/// `cross_entropy` of the outputs and the labels, over the whole batch.
class CrossEntropyLoss : public MeanLoss {
 public:
  explicit CrossEntropyLoss(const CrossEntropyLossOptions& options = {}) : options_(options) {}

 protected:
  Tensor sum_terms(const Value& output, const Value& labels) const override;
  Tensor count_terms(const Value& labels) const override;

 private:
  CrossEntropyLossOptions options_;
};

}  // namespace rondo::nn
