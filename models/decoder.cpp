#include "rondo/models/decoder.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "rondo/core/parameter_block.h"
#include "rondo/core/reporting_loss.h"
#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/adapter_config.h"
#include "rondo/models/balancing.h"
#include "rondo/models/blocks.h"
#include "rondo/models/norm_weight.h"
#include "rondo/models/pairs.h"

namespace rondo {
namespace {

class TokenEmbedding final : public Layer {
 public:
  explicit TokenEmbedding(const DecoderConfig& config)
      : weight_(add_parameter("weight", {config.vocab_size, config.hidden_size},
                              {.stddev = config.initializer_stddev})),
        padding_id_(config.padding_id) {}

  const Parameter& weight() const { return weight_; }
  bool runs_on_host() const override { return true; }

  Value forward(const Value& input) const override {
    const Weights table(weight_);
    const Tensor& ids = input["ids"].tensor();
    Value::Map output{{"hidden", table.plain().defined()
                                     ? embedding(table.plain(), ids, padding_id_)
                                     : to_dtype(embedding(table.narrow(), ids), table.dtype())}};
    for (const char* key : {"positions", "offsets", "max_length", "slots", "places", "last_tokens",
                            "one_each", kExpertCounts, kExpertCosts}) {
      if (const Value* entry = find_entry(input, key)) output.emplace_back(key, *entry);
    }
    return output;
  }

 private:
  Parameter weight_;
  std::int32_t padding_id_;
};

class FinalNorm final : public Layer {
 public:
  explicit FinalNorm(const DecoderConfig& config)
      : weight_(config,
                add_parameter("weight", {config.hidden_size}, NormWeight::initializer(config))),
        eps_(config.norm_eps) {}

  Value forward(const Value& input) const override {
    if (const Value* counts = find_entry(input, kExpertCounts)) return *counts;
    const Tensor normed = rms_norm(input["hidden"].tensor(), weight_, eps_);
    const Value* balancing = find_entry(input, kBalancingLoss);
    if (balancing == nullptr) return normed;
    return Value::Map{{"hidden", normed}, {kBalancingLoss, *balancing}};
  }

 private:
  NormWeight weight_;
  float eps_;
};

class NextTokenLoss final : public ReportingLoss {
 public:
  NextTokenLoss(const DecoderConfig& config, const Parameter& embedding_weight)
      : weight_(config.tied_head && !config.tuning.unties_head
                    ? share_parameter("weight", embedding_weight)
                    : add_parameter("weight", embedding_weight.shape(),
                                    {.stddev = config.initializer_stddev})) {}

  const Parameter& weight() const { return weight_; }

  Value report(const Value& output, const Value& labels) const override {
    if (has_pairs(labels)) return compare_pairs(output.tensor(), weight_, labels);
    const bool is_alone = !output.is_map();
    const Tensor loss = linear_cross_entropy(
        (is_alone ? output : output["hidden"]).tensor(), weight_, labels["rows"].tensor(),
        labels["targets"].tensor(),
        {.scale = static_cast<float>(labels["scale"].real()), .is_final = is_alone});
    return is_alone ? loss : add(loss, output[kBalancingLoss].tensor());
  }

 private:
  Parameter weight_;
};

class Logits final : public Layer {
 public:
  explicit Logits(const Parameter& weight) : weight_(share_parameter("weight", weight)) {}

  Value forward(const Value& input) const override {
    return project(input.tensor(), Weights(weight_));
  }

 private:
  Parameter weight_;
};

// Of frozen parameters that are fused, the first of which has that name.
std::optional<WeightFormat> format_for(const std::string& name, const std::vector<Parameter>& parts,
                                       const DecoderConfig& config, DType dtype) {
  const bool is_stack = parts[0].shape().size() == 3 && name.find(".experts.") != std::string::npos;
  const bool is_projection = is_stack || name.ends_with("_proj.weight") ||
                             (name.find(".in_proj_") != std::string::npos && !is_lora_name(name));
  if (!is_projection && name != kEmbeddingName && name != kHeadName) return std::nullopt;
  if (is_stack && config.experts.are_mxfp4) return WeightFormat::mxfp4;
  const auto has_whole_blocks = [&](const Parameter& part) {
    const std::int64_t matrix = numel(part.shape()) / (is_stack ? part.shape()[0] : 1);
    return matrix % FourBitTensor{WeightFormat::nf4}.block() == 0;
  };
  if (config.tuning.uses_nf4 && is_projection && std::ranges::all_of(parts, has_whole_blocks))
    return WeightFormat::nf4;
  if (dtype != DType::fp32 || !config.tuning.narrow_dtype) return std::nullopt;
  return config.tuning.narrow_dtype == DType::bf16 ? WeightFormat::bf16 : WeightFormat::fp16;
}

void pack_frozen(const std::vector<NamedParameter>& all, const DecoderConfig& config, DType dtype) {
  std::map<const Placement*, std::pair<std::string, std::vector<Parameter>>> fused;
  for (const auto& [name, parameter] : all) {
    auto& [first_name, parts] = fused[state_of(parameter).placement.get()];
    if (parts.empty()) first_name = name;
    parts.push_back(parameter);
  }
  for (const auto& [placement, entry] : fused) {
    const auto& [name, parts] = entry;
    if (std::ranges::any_of(parts, &Parameter::trainable)) continue;
    if (const auto format = format_for(name, parts, config, dtype)) pack(parts, *format);
  }
}

}  // namespace

Decoder::Decoder(const DecoderConfig& config, DType dtype) {
  const auto embedding = add_module("model.embed_tokens", std::make_shared<TokenEmbedding>(config));
  layers_.push_back(embedding);
  for (std::size_t i = 0; i < config.blocks.size(); ++i) {
    const std::string path = "model.layers." + std::to_string(i);
    mixing_layers_.push_back(layers_.size());
    for (std::shared_ptr<Layer>& layer : make_block(config, config.blocks[i], path))
      layers_.push_back(add_module(path, std::move(layer)));
  }
  layers_.push_back(add_module("model.norm", std::make_shared<FinalNorm>(config)));
  const auto loss =
      add_module("lm_head", std::make_shared<NextTokenLoss>(config, embedding->weight()));
  loss_ = loss;
  head_ = std::make_shared<Logits>(loss->weight());

  const Tuning& tuning = config.tuning;
  const std::vector<NamedParameter> all = named_parameters();
  for (const NamedParameter& named : all) {
    const bool is_tuned =
        !tuning.adapter || is_lora_name(named.name) || tuning.adapter->has_whole(named.name);
    if (is_tuned) tuned_.push_back(named);
    named.parameter.set_trainable(is_tuned && (tuning.adapter || !tuning.is_frozen));
  }
  pack_frozen(all, config, dtype);
  lay_out(modules(), dtype);
}

Modules Decoder::modules() const {
  Modules all(layers_.begin(), layers_.end());
  all.push_back(loss_);
  return all;
}

std::vector<NamedParameter> Decoder::base_parameters() const {
  std::vector<NamedParameter> base = named_parameters();
  std::erase_if(base, [](const NamedParameter& named) { return is_lora_name(named.name); });
  return base;
}

std::size_t Decoder::weight_bytes() const {
  std::set<const ParameterBlock*> blocks;
  for (const Parameter& parameter : parameters()) blocks.insert(state_of(parameter).block().get());
  std::size_t bytes = 0;
  for (const ParameterBlock* block : blocks) bytes += block->elements() * size_of(block->dtype());
  return bytes;
}

std::int64_t count_elements(const std::vector<NamedParameter>& parameters) {
  std::int64_t count = 0;
  for (const NamedParameter& named : parameters) count += numel(named.parameter.shape());
  return count;
}

}  // namespace rondo
