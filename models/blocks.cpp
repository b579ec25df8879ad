#include "rondo/models/blocks.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/experts.h"
#include "rondo/models/projections.h"

namespace rondo {
namespace {

constexpr Initializer kOnes{.mean = 1};

class SelfAttention final : public Module {
 public:
  SelfAttention(const DecoderConfig& config, const BlockConfig& block, const std::string& path)
      : heads_(config.heads),
        frequencies_(config.inverse_frequencies),
        rope_scale_(config.rope_scale),
        eps_(config.norm_eps),
        window_(block.window),
        qkv_(add_module("", Projections(config, path, config.hidden_size,
                                        {{"q_proj", width(heads_.query)},
                                         {"k_proj", width(heads_.key_value)},
                                         {"v_proj", width(heads_.key_value)}},
                                        config.qkv_bias))),
        output_(add_module("", Projections(config, path, width(heads_.query),
                                           {{"o_proj", config.hidden_size}}, config.output_bias))) {
    if (config.qk_norm) {
      query_norm_ = add_parameter("q_norm.weight", {heads_.size}, kOnes);
      key_norm_ = add_parameter("k_norm.weight", {heads_.size}, kOnes);
    }
    if (config.attention_sinks)
      sinks_ = add_parameter("sinks", {heads_.query}, {.stddev = config.initializer_stddev});
  }

  Tensor operator()(const Tensor& x, const Value& input) const {
    const Tensor& positions = input["positions"].tensor();
    const Tensor qkv = qk_norm_rope(qkv_(x), positions, heads_,
                                    {frequencies_, rope_scale_, query_norm_, key_norm_, eps_});
    const AttentionOptions options{window_, sinks_};
    if (const Value* cache = find_entry(input, "cache")) {
      const Tensor& slots = input["slots"].tensor();
      store_keys(cache->tensor(), qkv, slots, heads_);
      if (find_entry(input, "offsets") == nullptr)
        return output_(attend_to_cache(qkv, cache->tensor(), slots, positions, heads_, options));
    }
    return output_(
        attend(qkv, input["offsets"].tensor(), input["max_length"].integer(), heads_, options));
  }

 private:
  std::int64_t width(int heads) const { return std::int64_t{heads} * heads_.size; }

  Heads heads_;
  std::vector<float> frequencies_;
  float rope_scale_, eps_;
  std::int64_t window_;
  const Projections &qkv_, &output_;
  Parameter query_norm_, key_norm_, sinks_;
};

class DenseBlock final : public Layer {
 public:
  DenseBlock(const DecoderConfig& config, const BlockConfig& block, const std::string& path)
      : eps_(config.norm_eps),
        attention_(add_module("self_attn", SelfAttention(config, block, path + ".self_attn"))),
        gate_up_(add_module("mlp", Projections(config, path + ".mlp", config.hidden_size,
                                               {{"gate_proj", config.intermediate_size},
                                                {"up_proj", config.intermediate_size}},
                                               config.mlp_bias))),
        down_(add_module("mlp", Projections(config, path + ".mlp", config.intermediate_size,
                                            {{"down_proj", config.hidden_size}}, config.mlp_bias))),
        attention_norm_(add_parameter("input_layernorm.weight", {config.hidden_size}, kOnes)),
        mlp_norm_(add_parameter("post_attention_layernorm.weight", {config.hidden_size}, kOnes)) {}

  Value forward(const Value& input) const override {
    ResidualNorm x = residual_rms_norm(input["hidden"].tensor(), {}, attention_norm_, eps_);
    const Tensor attended = attention_(x.normed, input);
    x = residual_rms_norm(x.sum, attended, mlp_norm_, eps_);
    return input.with("hidden", add(x.sum, down_(swiglu(gate_up_(x.normed)))));
  }

 private:
  float eps_;
  const SelfAttention& attention_;
  const Projections &gate_up_, &down_;
  Parameter attention_norm_, mlp_norm_;
};

class AttentionLayer final : public Layer {
 public:
  AttentionLayer(const DecoderConfig& config, const BlockConfig& block, const std::string& path)
      : eps_(config.norm_eps),
        attention_(add_module("self_attn", SelfAttention(config, block, path + ".self_attn"))),
        norm_(add_parameter("input_layernorm.weight", {config.hidden_size}, kOnes)) {}

  Value forward(const Value& input) const override {
    const ResidualNorm x = residual_rms_norm(input["hidden"].tensor(), {}, norm_, eps_);
    return input.with("hidden", add(x.sum, attention_(x.normed, input)));
  }

 private:
  float eps_;
  const SelfAttention& attention_;
  Parameter norm_;
};

}  // namespace

std::vector<std::shared_ptr<Layer>> make_block(const DecoderConfig& config,
                                               const BlockConfig& block, const std::string& path) {
  if (!block.has_experts) return {std::make_shared<DenseBlock>(config, block, path)};
  return {std::make_shared<AttentionLayer>(config, block, path), make_experts_layer(config, path)};
}

const Value* find_entry(const Value& map, std::string_view key) {
  for (const auto& [name, value] : map.map()) {
    if (name == key) return &value;
  }
  return nullptr;
}

}  // namespace rondo
