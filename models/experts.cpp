#include "rondo/models/experts.h"

#include <fmt/core.h>

#include <cmath>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/adapter_config.h"
#include "rondo/models/balancing.h"
#include "rondo/models/norm_weight.h"
#include "rondo/models/projections.h"

namespace rondo {
namespace {

// One of the two products of every expert, and the adapter's part for it.
class ExpertProjections final : public Module {
 public:
  /// `path` is the experts' module.
  ExpertProjections(const DecoderConfig& config, const std::string& path, ExpertMatrix matrix)
      : count_(config.experts.count),
        inputs_first_(config.experts.style == ExpertsConfig::Style::gpt_oss) {
    const bool is_down = matrix == ExpertMatrix::down;
    const std::int64_t in = is_down ? config.experts.width : config.hidden_size;
    const std::int64_t out = is_down ? config.hidden_size : 2 * config.experts.width;
    const Initializer initializer{.stddev = config.initializer_stddev};
    if (inputs_first_) {
      weight_ = add_parameter(name_of(matrix), {count_, in, out}, initializer);
      bias_ = add_parameter(fmt::format("{}_bias", name_of(matrix)), {count_, out}, {});
    } else {
      std::vector<std::pair<std::string, Shape>> parts;
      for (std::int64_t expert = 0; expert < count_; ++expert) {
        for (const char* name : is_down ? std::vector{"down"} : std::vector{"gate", "up"})
          parts.emplace_back(fmt::format("{}.{}_proj.weight", expert, name),
                             Shape{is_down ? out : out / 2, in});
      }
      weight_ = add_fused_parameter(parts, initializer);
    }

    const AdapterConfig* adapter = config.tuning.adapter.get();
    if (adapter != nullptr) low_rank_ = adapter->of_experts(path, matrix, inputs_first_);
    if (!low_rank_) return;
    const std::int64_t ranks = count_ * low_rank_->rank;
    const auto [of_a, of_b] = low_rank_->is_swapped ? std::pair(out, in) : std::pair(in, out);
    a_ = add_parameter(low_rank_->prefix + "lora_A.weight", {ranks, of_a}, lora_initializer(of_a));
    b_ = add_parameter(low_rank_->prefix + "lora_B.weight", {of_b, ranks}, {});
    dropout_ = adapter->dropout();
  }

  const Parameter& bias() const { return bias_; }

  Tensor operator()(const Tensor& x, const Routing& routing, const Tensor& bias = {}) const {
    const ExpertLinearOptions options{inputs_first_, bias};
    if (!low_rank_) return expert_linear(x, routing, Weights(weight_), options);
    const bool is_swapped = low_rank_->is_swapped;
    const Tensor a = a_;
    const Tensor b = permute(reshape(b_, {-1, low_rank_->rank, count_}), {2, 0, 1});
    const Tensor input = dropout_ > 0 && is_training() ? dropout(x, dropout_) : x;
    const Tensor low =
        mul(expert_linear(input, routing, is_swapped ? b : a, {is_swapped}), low_rank_->scale);
    const Tensor y = expert_linear(x, routing, Weights(weight_), options);
    return expert_linear(low, routing, is_swapped ? a : b, {.inputs_first = is_swapped, .onto = y});
  }

 private:
  std::int64_t count_;
  bool inputs_first_;
  Parameter weight_, bias_;
  std::optional<ExpertLowRank> low_rank_;
  Parameter a_, b_;
  double dropout_ = 0;
};

class ExpertsLayer final : public Layer {
 public:
  ExpertsLayer(const DecoderConfig& config, const std::string& path)
      : experts_(config.experts),
        eps_(config.norm_eps),
        gate_up_(add_module("mlp.experts", ExpertProjections(config, path + ".mlp.experts",
                                                             ExpertMatrix::gate_up))),
        down_(add_module("mlp.experts",
                         ExpertProjections(config, path + ".mlp.experts", ExpertMatrix::down))),
        router_(add_parameter(is_gpt_oss() ? "mlp.router.weight" : "mlp.gate.weight",
                              {experts_.count, config.hidden_size},
                              {.stddev = config.initializer_stddev})),
        norm_(config, add_parameter("post_attention_layernorm.weight", {config.hidden_size},
                                    NormWeight::initializer(config))) {
    if (is_gpt_oss()) router_bias_ = add_parameter("mlp.router.bias", {experts_.count}, {});
    if (experts_.shared_width == 0) return;
    shared_ = &add_module("mlp.shared_expert",
                          GatedMlp(config, path + ".mlp.shared_expert", experts_.shared_width));
    shared_gate_ = &add_module("mlp", Projections(config, path + ".mlp", config.hidden_size,
                                                  {{"shared_expert_gate", 1}}, false));
  }

  Value forward(const Value& input) const override {
    const ResidualNorm x = residual_rms_norm(input["hidden"].tensor(), {}, norm_, eps_);
    const Tensor scores = to_dtype(linear(x.normed, router_, router_bias_), DType::fp32);
    const Value chosen =
        this_pass::save_for_recompute([&] { return choose_experts(scores, experts_.per_token); });
    const Routing routing = route(chosen.tensor(), experts_.count);
    const Tensor weights = experts_.normalizes ? softmax(where(routing.mask, scores, -HUGE_VAL), -1)
                                               : where(routing.mask, softmax(scores, -1), 0);
    const Value output = add_balancing_terms(input, scores, routing.mask);

    // The weights are applied before the last product, so its bias needs them too.
    Tensor residual =
        is_gpt_oss() ? add(x.sum, matmul(to_dtype(weights, x.sum.dtype()), down_.bias())) : x.sum;
    if (shared_ != nullptr)
      residual = residual + sigmoid((*shared_gate_)(x.normed)) * (*shared_)(x.normed);
    Tensor copies = gate_up_(spread_to_experts(x.normed, routing), routing, gate_up_.bias());
    copies = expert_gate(copies, routing, weights, is_gpt_oss() ? Gate::clamped : Gate::plain);
    return output.with("hidden", collect_from_experts(down_(copies, routing), routing, residual));
  }

 private:
  bool is_gpt_oss() const { return experts_.style == ExpertsConfig::Style::gpt_oss; }

  ExpertsConfig experts_;
  float eps_;
  const ExpertProjections &gate_up_, &down_;
  Parameter router_;
  NormWeight norm_;
  Parameter router_bias_;
  const GatedMlp* shared_ = nullptr;
  const Projections* shared_gate_ = nullptr;
};

}  // namespace

std::shared_ptr<Layer> make_experts_layer(const DecoderConfig& config, const std::string& path) {
  return std::make_shared<ExpertsLayer>(config, path);
}

}  // namespace rondo
