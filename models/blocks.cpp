#include "rondo/models/blocks.h"

#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/experts.h"
#include "rondo/models/mixers.h"
#include "rondo/models/norm_weight.h"
#include "rondo/models/projections.h"

namespace rondo {
namespace {

const char* mixer_name(const BlockConfig& block) {
  return block.is_linear ? "linear_attn" : "self_attn";
}

std::shared_ptr<Mixer> make_mixer(const DecoderConfig& config, const BlockConfig& block,
                                  const std::string& path) {
  const std::string own = path + '.' + mixer_name(block);
  return block.is_linear ? make_delta_net(config, own) : make_attention(config, block, own);
}

class DenseBlock final : public Layer {
 public:
  DenseBlock(const DecoderConfig& config, const BlockConfig& block, const std::string& path)
      : eps_(config.norm_eps),
        mixer_(add_module(mixer_name(block), make_mixer(config, block, path))),
        mlp_(add_module("mlp", GatedMlp(config, path + ".mlp", config.intermediate_size))),
        mixer_norm_(config, add_parameter("input_layernorm.weight", {config.hidden_size},
                                          NormWeight::initializer(config))),
        mlp_norm_(config, add_parameter("post_attention_layernorm.weight", {config.hidden_size},
                                        NormWeight::initializer(config))) {}

  Value forward(const Value& input) const override {
    ResidualNorm x = residual_rms_norm(input["hidden"].tensor(), {}, mixer_norm_, eps_);
    const Tensor mixed = (*mixer_)(x.normed, input);
    x = residual_rms_norm(x.sum, mixed, mlp_norm_, eps_);
    return input.with("hidden", add(x.sum, mlp_(x.normed)));
  }

 private:
  float eps_;
  std::shared_ptr<const Mixer> mixer_;
  const GatedMlp& mlp_;
  NormWeight mixer_norm_, mlp_norm_;
};

class MixerLayer final : public Layer {
 public:
  MixerLayer(const DecoderConfig& config, const BlockConfig& block, const std::string& path)
      : eps_(config.norm_eps),
        mixer_(add_module(mixer_name(block), make_mixer(config, block, path))),
        norm_(config, add_parameter("input_layernorm.weight", {config.hidden_size},
                                    NormWeight::initializer(config))) {}

  Value forward(const Value& input) const override {
    const ResidualNorm x = residual_rms_norm(input["hidden"].tensor(), {}, norm_, eps_);
    return input.with("hidden", add(x.sum, (*mixer_)(x.normed, input)));
  }

 private:
  float eps_;
  std::shared_ptr<const Mixer> mixer_;
  NormWeight norm_;
};

}  // namespace

std::vector<std::shared_ptr<Layer>> make_block(const DecoderConfig& config,
                                               const BlockConfig& block, const std::string& path) {
  if (!block.has_experts) return {std::make_shared<DenseBlock>(config, block, path)};
  return {std::make_shared<MixerLayer>(config, block, path), make_experts_layer(config, path)};
}

const Value* find_entry(const Value& map, std::string_view key) {
  for (const auto& [name, value] : map.map()) {
    if (name == key) return &value;
  }
  return nullptr;
}

}  // namespace rondo
