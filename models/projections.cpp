#include "rondo/models/projections.h"

#include <cmath>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/adapter_config.h"

namespace rondo {

Initializer lora_initializer(std::int64_t inputs) {
  return {.bound = static_cast<float>(1 / std::sqrt(inputs))};
}

Projections::Projections(const DecoderConfig& config, const std::string& path, std::int64_t in,
                         const Outputs& outputs, bool with_bias) {
  std::vector<std::pair<std::string, Shape>> weights;
  std::vector<std::pair<std::string, Shape>> biases;
  for (const auto& [name, out] : outputs) {
    weights.emplace_back(name + ".weight", Shape{out, in});
    biases.emplace_back(name + ".bias", Shape{out});
  }
  weight_ = add_fused_parameter(weights, {.stddev = config.initializer_stddev});
  if (with_bias) bias_ = add_fused_parameter(biases, {});

  const AdapterConfig* adapter = config.tuning.adapter.get();
  if (adapter == nullptr) return;
  std::vector<std::pair<std::string, Shape>> downs;
  std::int64_t column = 0;
  for (const auto& [name, out] : outputs) {
    if (const std::optional<LowRank> own = adapter->of_module(path + '.' += name)) {
      downs.emplace_back(name + kLoraA, Shape{own->rank, in});
      ranks_.push_back(own->rank);
      adapted_.push_back({column, own->scale, add_parameter(name + kLoraB, {out, own->rank}, {})});
    }
    column += out;
  }
  if (!downs.empty()) downs_ = add_fused_parameter(downs, lora_initializer(in));
  dropout_ = adapter->dropout();
}

Tensor Projections::operator()(const Tensor& x) const {
  std::vector<Tensor> lows;
  if (!adapted_.empty()) {
    const Tensor all = linear(dropout_ > 0 && is_training() ? dropout(x, dropout_) : x, downs_);
    lows = ranks_.size() == 1 ? std::vector{all} : split_with_sizes(all, ranks_, -1);
    for (std::size_t i = 0; i < lows.size(); ++i) lows[i] = mul(lows[i], adapted_[i].scale);
  }
  Tensor y = project(x, Weights(weight_), bias_);
  for (std::size_t i = 0; i < lows.size(); ++i)
    y = add_low_rank(y, adapted_[i].first_column, lows[i], adapted_[i].up);
  return y;
}

GatedMlp::GatedMlp(const DecoderConfig& config, const std::string& path, std::int64_t width)
    : gate_up_(
          add_module("", Projections(config, path, config.hidden_size,
                                     {{"gate_proj", width}, {"up_proj", width}}, config.mlp_bias))),
      down_(add_module("", Projections(config, path, width, {{"down_proj", config.hidden_size}},
                                       config.mlp_bias))) {}

Tensor GatedMlp::operator()(const Tensor& x) const { return down_(swiglu(gate_up_(x))); }

}  // namespace rondo
