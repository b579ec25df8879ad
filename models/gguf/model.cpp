#include <algorithm>
#include <cmath>
#include <map>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/models/composite.h"
#include "rondo/models/gguf/gguf.h"
#include "rondo/models/rope.h"

namespace rondo::gguf {
namespace {

const std::map<std::string, std::string, std::less<>> kArchitectures = {
    {"llama", "llama"}, {"mistral", "llama"},      {"qwen2", "qwen2"},
    {"qwen3", "qwen3"}, {"qwen3_moe", "qwen3moe"}, {"qwen3_5_text", "qwen35"}};

// By the last part of a module's name.
const std::map<std::string, std::string, std::less<>> kModules = {
    {"embed_tokens", "token_embd"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"q_proj", "attn_q"},
    {"k_proj", "attn_k"},
    {"v_proj", "attn_v"},
    {"o_proj", "attn_output"},
    {"q_norm", "attn_q_norm"},
    {"k_norm", "attn_k_norm"},
    {"gate_proj", "ffn_gate"},
    {"up_proj", "ffn_up"},
    {"down_proj", "ffn_down"},
    {"gate", "ffn_gate_inp"},
    {"in_proj_qkv", "attn_qkv"},
    {"in_proj_z", "attn_gate"},
    {"in_proj_a", "ssm_alpha"},
    {"in_proj_b", "ssm_beta"},
    {"out_proj", "ssm_out"},
    {"conv1d", "ssm_conv1d"},
    {"norm", "ssm_norm"}};

// With RoPE in transformers 4's spelling.
Json config_of(LanguageModel& model) {
  Json config = text_config_of(model.files().config());
  spell_rope_portably(config);
  return config;
}

std::string architecture_of(const Json& config) {
  const std::string type = config.at("model_type");
  const auto found = kArchitectures.find(type);
  RONDO_CHECK(found != kArchitectures.end(),
              "Rondo writes no GGUF of a {} model. Use llama.cpp's convert_hf_to_gguf.py.", type);
  return found->second;
}

std::string rope_type_of(const Json& config) {
  return config["rope_scaling"].is_null() ? "default" : config["rope_scaling"]["rope_type"];
}

void require(bool holds, const char* what) {
  RONDO_CHECK(
      holds, "llama.cpp does not compute this family with {}, so Rondo writes no GGUF of it", what);
}

void describe_rope(const Json& json, const DecoderConfig& config, const std::string& prefix,
                   Metadata& metadata) {
  metadata.add_number(prefix + "freq_base", json["rope_theta"]);
  metadata.add_count(prefix + "dimension_count", 2 * std::ssize(config.inverse_frequencies));
  const std::string type = rope_type_of(json);
  require(type != "llama3" || prefix.starts_with("llama."), "llama3 RoPE");
  if (type != "linear" && type != "yarn") return;
  const Json& scaling = json["rope_scaling"];
  for (const char* key : {"beta_fast", "beta_slow", "attention_factor", "mscale", "truncate"})
    require(scaling.value(key, Json()).is_null(), "YaRN's rarer settings");
  const std::int64_t original =
      scaling.value("original_max_position_embeddings", config.max_positions);
  metadata.add_text(prefix + "scaling.type", type);
  metadata.add_number(prefix + "scaling.factor",
                      scaling.value("factor", static_cast<double>(config.max_positions) /
                                                  static_cast<double>(original)));
  if (type == "yarn") metadata.add_count(prefix + "scaling.original_context_length", original);
}

void describe_delta_nets(const DecoderConfig& config, const std::string& prefix,
                         Metadata& metadata) {
  const DeltaHeads& heads = config.delta_heads;
  require(heads.key_size == heads.value_size, "keys and values of two sizes");
  const std::int64_t interval =
      std::ranges::find(config.blocks, false, &BlockConfig::is_linear) - config.blocks.begin() + 1;
  for (std::int64_t i = 0; i < std::ssize(config.blocks); ++i)
    require(config.blocks[i].is_linear == ((i + 1) % interval != 0),
            "attention at uneven intervals");
  metadata.add_count(prefix + "full_attention_interval", interval);
  metadata.add_count(prefix + "ssm.conv_kernel", config.conv_taps);
  metadata.add_count(prefix + "ssm.state_size", heads.key_size);
  metadata.add_count(prefix + "ssm.group_count", heads.key);
  metadata.add_count(prefix + "ssm.time_step_rank", heads.value);
  metadata.add_count(prefix + "ssm.inner_size", heads.value_width());
  // The frequencies take turns among time, height and width, which for text are all alike.
  const auto pairs = static_cast<std::int32_t>(config.inverse_frequencies.size());
  metadata.add_list(prefix + "rope.dimension_sections",
                    std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
}

class Lister {
 public:
  Lister(LanguageModel& model, const StoredWeights& weights, Type type)
      : config_(model.config()),
        weights_(weights),
        type_(type),
        json_(config_of(model)),
        is_llama_(architecture_of(json_) == "llama") {}

  void add(const std::string& name, const Shape& shape) {
    const std::optional<StackedPlace> place = stacked_place_of(name);
    if (place && name.find(".experts.0.") == std::string::npos) return;
    Rows rows{name_of(name, place.has_value()), shape, Type::fp32, reader_of(name, shape.back())};
    if (place) stack_experts(name, rows);
    if (rows.name.find("conv1d") != std::string::npos) rows.shape = {shape[0], shape[2]};
    const bool is_router = rows.name.find("gate_inp") != std::string::npos;
    if (shape.size() == 2 && !is_router)
      rows.type = type_ == Type::q8_0 && shape.back() % kQ8Block != 0 ? Type::bf16 : type_;
    adapt(rows);
    tensors_.push_back(std::move(rows));
  }

  std::vector<Rows> finish() && {
    if (rope_type_of(json_) != "llama3") return std::move(tensors_);
    const std::vector<float>& frequencies = config_.inverse_frequencies;
    const auto divisors = [&frequencies, theta = json_["rope_theta"].get<double>()](
                              std::int64_t /*row*/, float* out) {
      const auto pairs = static_cast<double>(frequencies.size());
      for (std::size_t i = 0; i < frequencies.size(); ++i)
        out[i] =
            static_cast<float>(std::pow(theta, -static_cast<double>(i) / pairs) / frequencies[i]);
    };
    tensors_.push_back({"rope_freqs.weight", {std::ssize(frequencies)}, Type::fp32, divisors});
    return std::move(tensors_);
  }

 private:
  using Read = decltype(Rows::read);
  using Source = std::function<std::int64_t(std::int64_t)>;

  std::string name_of(const std::string& name, bool is_expert) const {
    constexpr std::string_view kBlocks = "model.layers.";
    if (name == "model.norm.weight") return "output_norm.weight";
    const std::string block = name.starts_with(kBlocks)
                                  ? fmt::format("blk.{}.", std::stoi(name.substr(kBlocks.size())))
                                  : "";
    if (name.ends_with("A_log")) return block + "ssm_a";
    if (name.ends_with("dt_bias")) return block + "ssm_dt.bias";
    const std::size_t end = name.rfind('.');
    const std::size_t begin = name.rfind('.', end - 1) + 1;
    std::string module = kModules.at(name.substr(begin, end - begin));
    if (module == "ffn_norm" && config_.gated_attention) module = "post_attention_norm";
    return block + module + (is_expert ? "_exps" : "") + name.substr(end);
  }

  Read reader_of(const std::string& name, std::int64_t width) const {
    return [&reader = weights_.reader(), &tensor = weights_.tensor_of(name), width](
               std::int64_t row, float* out) {
      std::vector<float> stored(width);
      reader.read(tensor, row * width, width, stored.data());
      convert(stored.data(), tensor.dtype, out, DType::fp32, width);
    };
  }

  void stack_experts(const std::string& first, Rows& rows) const {
    std::vector<Read> experts;
    const std::size_t number = first.find(".experts.0.") + std::string_view(".experts.").size();
    for (std::int64_t i = 0; i < config_.experts.count; ++i)
      experts.push_back(
          reader_of(std::string(first).replace(number, 1, std::to_string(i)), rows.shape[1]));
    rows.read = [experts, each = rows.shape[0]](std::int64_t row, float* out) {
      experts[row / each](row % each, out);
    };
    rows.shape.insert(rows.shape.begin(), config_.experts.count);
  }

  static void reorder_columns(Rows& rows, const Source& source) {
    rows.read = [read = rows.read, source, width = rows.shape.back()](std::int64_t row,
                                                                      float* out) {
      std::vector<float> values(width);
      read(row, values.data());
      for (std::int64_t i = 0; i < width; ++i) out[i] = values[source(i)];
    };
  }
  // A matrix's rows, or a vector's elements.
  static void reorder_outputs(Rows& rows, const Source& source) {
    if (rows.shape.size() == 1) return reorder_columns(rows, source);
    rows.read = [read = rows.read, source](std::int64_t row, float* out) {
      read(source(row), out);
    };
  }
  static void change(Rows& rows, float (*function)(float)) {
    rows.read = [read = rows.read, function, width = rows.shape.back()](std::int64_t row,
                                                                        float* out) {
      read(row, out);
      std::transform(out, out + width, out, function);
    };
  }

  void adapt(Rows& rows) const {
    const auto is = [&](const char* module) {
      return rows.name.find(fmt::format(".{}.", module)) != std::string::npos;
    };
    // Its Llama rotates neighbours, not a head's two halves.
    if (is_llama_ && (is("attn_q") || is("attn_k"))) {
      reorder_outputs(rows, [size = config_.heads.size](std::int64_t i) {
        return i - i % size + i % size / 2 + i % 2 * size / 2;
      });
    }
    if (config_.norms_less_one && rows.name.ends_with("norm.weight") && !is("ssm_norm"))
      change(rows, [](float value) { return value + 1; });

    // Its value heads take the key heads in turn, where transformers' come in groups.
    const DeltaHeads heads = config_.delta_heads;
    const auto in_turns = [heads](std::int64_t first, std::int64_t size) -> Source {
      return [=](std::int64_t i) {
        const std::int64_t head = (i - first) / size;
        return i < first
                   ? i
                   : i + (head % heads.key * (heads.value / heads.key) + head / heads.key - head) *
                             size;
      };
    };
    const bool is_rate = rows.name.ends_with("ssm_a");
    if (is_rate) change(rows, [](float value) { return -std::exp(value); });
    if (is_rate || is("ssm_dt") || is("ssm_alpha") || is("ssm_beta"))
      reorder_outputs(rows, in_turns(0, 1));
    if (is("attn_qkv") || is("ssm_conv1d"))
      reorder_outputs(rows, in_turns(2 * heads.key_width(), heads.value_size));
    if (is("attn_gate")) reorder_outputs(rows, in_turns(0, heads.value_size));
    if (is("ssm_out")) reorder_columns(rows, in_turns(0, heads.value_size));
  }

  const DecoderConfig& config_;
  const StoredWeights& weights_;
  Type type_;
  Json json_;
  bool is_llama_;
  std::vector<Rows> tensors_;
};

}  // namespace

void describe_model(LanguageModel& model, Type type, Metadata& metadata, const Log& log) {
  constexpr int kMostlyQ8 = 7;
  constexpr int kMostlyBf16 = 32;
  const DecoderConfig& config = model.config();
  const Json json = config_of(model);
  const std::string architecture = architecture_of(json);
  const std::string prefix = architecture + '.';
  require(!config.output_bias || architecture == "llama", "attention_bias");
  require(architecture != "qwen2" ||
              std::int64_t{config.heads.query} * config.heads.size == config.hidden_size,
          "a head_dim of its own");
  std::int64_t context = config.max_positions;
  for (const BlockConfig& block : config.blocks)
    context = std::min(context, block.window > 0 ? block.window : context);
  if (context < config.max_positions && log.warning)
    log.warning(fmt::format(
        "llama.cpp has no sliding window in this family, so the context is given as {} tokens",
        context));

  metadata.add_text("general.architecture", architecture);
  metadata.add_count("general.file_type", type == Type::q8_0 ? kMostlyQ8 : kMostlyBf16);
  metadata.add_count("general.quantization_version", 2);
  metadata.add_count(prefix + "block_count", std::ssize(config.blocks));
  metadata.add_count(prefix + "context_length", context);
  metadata.add_count(prefix + "vocab_size", config.vocab_size);
  metadata.add_count(prefix + "embedding_length", config.hidden_size);
  metadata.add_count(prefix + "feed_forward_length", config.intermediate_size);
  metadata.add_count(prefix + "attention.head_count", config.heads.query);
  metadata.add_count(prefix + "attention.head_count_kv", config.heads.key_value);
  metadata.add_count(prefix + "attention.key_length", config.heads.size);
  metadata.add_count(prefix + "attention.value_length", config.heads.size);
  metadata.add_number(prefix + "attention.layer_norm_rms_epsilon", config.norm_eps);
  describe_rope(json, config, prefix + "rope.", metadata);
  if (architecture == "qwen35") describe_delta_nets(config, prefix, metadata);
  if (architecture != "qwen3moe") return;
  require(config.blocks_with_experts() == std::ssize(config.blocks), "dense blocks");
  require(config.experts.normalizes, "norm_topk_prob off");
  metadata.add_count(prefix + "expert_count", config.experts.count);
  metadata.add_count(prefix + "expert_used_count", config.experts.per_token);
  metadata.add_count(prefix + "expert_feed_forward_length", config.experts.width);
}

std::vector<Rows> list_tensors(LanguageModel& model, const StoredWeights& weights, Type type) {
  Lister lister(model, weights, type);
  for (const auto& [name, parameter] : model.decoder().base_parameters())
    lister.add(name, parameter.shape());
  return std::move(lister).finish();
}

}  // namespace rondo::gguf
