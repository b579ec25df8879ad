#include "rondo/models/families.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/kernels/heads.h"
#include "rondo/models/composite.h"
#include "rondo/models/families/family.h"
#include "rondo/models/rope.h"

namespace rondo {
namespace {

constexpr std::int64_t kMaxBlocks = 4096;

#define RONDO_LIST_FAMILY(name) &(name),
constexpr const Family* kFamilies[] = {RONDO_FAMILIES(RONDO_LIST_FAMILY)};
#undef RONDO_LIST_FAMILY

const Family& find_family(const Settings& settings) {
  const std::string type = settings.text("model_type");
  const Json* architectures = settings.find("architectures");
  std::string known;
  for (const Family* entry : kFamilies) {
    const Family& family = *entry;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
    if (family.model_type != type) continue;
    if (architectures != nullptr && !architectures->empty() &&
        std::find(architectures->begin(), architectures->end(), Json(family.architecture)) ==
            architectures->end()) {
      settings.refuse("architectures",
                      fmt::format("Rondo implements only {} of this family", family.architecture));
    }
    return family;
  }
  settings.refuse("model_type",
                  fmt::format("Rondo does not implement this architecture{}. It has {}.",
                              architectures != nullptr
                                  ? fmt::format(" {:.120}", architectures->dump(-1, ' ', true))
                                  : "",
                              known));
}

void refuse_unimplemented(const Settings& settings) {
  if (const std::string activation = settings.text("hidden_act", "silu");
      activation != "silu" && activation != "swish") {
    settings.refuse("hidden_act", "Rondo implements only silu");
  }
  if (settings.number("attention_dropout", 0) != 0) {
    settings.refuse("attention_dropout",
                    "Rondo's attention has no dropout. Set it to 0 to train without.");
  }
  if (settings.find("transformers_weights") != nullptr) {
    settings.refuse(
        "transformers_weights",
        "Rondo reads only model.safetensors or its index. Rename the file, and remove this key.");
  }
  if (settings.find("per_layer_config") != nullptr) {
    settings.refuse("per_layer_config", "Rondo needs every block to have the same settings");
  }
  if (!settings.flag("is_causal", true))
    settings.refuse("is_causal", "Rondo's attention is causal");
  for (const char* key : {"rope_interleaved", "use_mrope"}) {
    if (settings.flag(key, false))
      settings.refuse(key, "Rondo does not implement this kind of RoPE");
  }
}

Heads read_heads(const Settings& settings, const Family& family, std::int64_t hidden_size) {
  const std::int64_t query = settings.count("num_attention_heads");
  // A null means one for each query head; only an absent key has the family's default.
  const std::int64_t key_value =
      settings.count("num_key_value_heads", settings.json().contains("num_key_value_heads")
                                                ? query
                                                : family.key_value_heads.value_or(query));
  const std::int64_t size =
      settings.count("head_dim", family.head_size.value_or(hidden_size / query));
  if (query > 4096) settings.refuse("num_attention_heads", "expected at most 4096");
  if (query % key_value != 0) {
    settings.refuse("num_key_value_heads",
                    fmt::format("expected a divisor of the {} attention heads", query));
  }
  if (size == 0 || size % 2 != 0 || size > kMaxHeadSize) {
    settings.refuse("head_dim",
                    fmt::format("a head has {} elements, and Rondo needs an even number up to {}",
                                size, kMaxHeadSize));
  }
  return {static_cast<int>(query), static_cast<int>(key_value), static_cast<int>(size)};
}

// As in torch.nn.Embedding, a negative id counts from the end.
std::int32_t read_padding_id(const Settings& settings, std::int64_t vocab_size) {
  const Json* id = settings.find("pad_token_id");
  if (id == nullptr) return -1;
  if (!id->is_number_integer() || *id < -vocab_size || *id >= vocab_size) {
    settings.refuse("pad_token_id",
                    fmt::format("expected a token id below vocab_size, {}", vocab_size));
  }
  return static_cast<std::int32_t>((id->get<std::int64_t>() + vocab_size) % vocab_size);
}

}  // namespace

TokenLimits read_token_limits(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  const Json json =
      std::filesystem::exists(path) ? text_config_of(read_json_object(path)) : Json::object();
  const Settings settings(json, path.string() + ": ");
  std::int64_t max_positions = INT32_MAX;
  for (const Family* family : kFamilies) {
    if (family->model_type == settings.text("model_type", ""))
      max_positions = family->max_positions;
  }
  return {settings.count("vocab_size", INT32_MAX),
          settings.count("max_position_embeddings", max_positions)};
}

DecoderConfig read_decoder_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  for (const std::filesystem::path& adapter : {folder, folder / "adapter"}) {
    RONDO_CHECK(
        std::filesystem::exists(path) || !std::filesystem::exists(adapter / "adapter_config.json"),
        "{} holds an adapter, not a model. Give that to --adapter, and its base to --model.",
        adapter.string());
  }
  RONDO_CHECK(!std::filesystem::exists(folder / "checkpoint.json") ||
                  (std::filesystem::exists(folder / "model.safetensors") &&
                   !std::filesystem::exists(folder / "adapter_config.json")),
              "{0} is a checkpoint of an adapter, or of several hosts. Use `rondo export {0} --out "
              "DIR` first.",
              folder.string());
  for (const char* inner : {"model", "snapshots"}) {  // a run's folder, or one of the hub's cache
    RONDO_CHECK(std::filesystem::exists(path) || !std::filesystem::is_directory(folder / inner),
                "{} has no config.json. Look for the model in {}.", folder.string(),
                (folder / inner).string());
  }
  const Json json = text_config_of(read_json_object(path));
  const Settings settings(json, path.string() + ": ");
  const Family& family = find_family(settings);
  refuse_unimplemented(settings);

  DecoderConfig config;
  config.vocab_size = settings.count("vocab_size");
  config.hidden_size = settings.count("hidden_size");
  config.intermediate_size = settings.count("intermediate_size", family.intermediate_size);
  const std::int64_t blocks = settings.count("num_hidden_layers");
  if (blocks > kMaxBlocks)
    settings.refuse("num_hidden_layers", fmt::format("expected at most {}", kMaxBlocks));
  config.blocks.resize(blocks);
  const Json* types = settings.find("layer_types");
  if (types != nullptr && !types->is_array()) settings.refuse("layer_types", "expected a list");
  if (types != nullptr && std::ssize(*types) != blocks) {
    settings.refuse(
        "num_hidden_layers",
        fmt::format("layer_types has {} entries. Make them agree, or remove layer_types.",
                    types->size()));
  }
  config.heads = read_heads(settings, family, config.hidden_size);
  config.max_positions = settings.count("max_position_embeddings", family.max_positions);
  Rope rope = read_rope(settings, config.heads.size, config.max_positions, family.rotated_share);
  config.inverse_frequencies = std::move(rope.inverse_frequencies);
  config.rope_scale = rope.scale;
  config.norm_eps = static_cast<float>(settings.number("rms_norm_eps", family.norm_eps));
  config.tied_head = settings.flag("tie_word_embeddings", false);
  config.padding_id = read_padding_id(settings, config.vocab_size);
  config.initializer_stddev = static_cast<float>(settings.number("initializer_range", 0.02));
  family.customize(settings, config);
  if (settings.find("quantization_config") != nullptr && !config.experts.are_mxfp4) {
    settings.refuse(
        "quantization_config",
        fmt::format("Rondo does not read weights that are quantised with {:.40}, only GPT-OSS's "
                    "MXFP4. Use the original model, with --quantize nf4 to save memory.",
                    settings.section("quantization_config").text("quant_method", "this method")));
  }
  return config;
}

}  // namespace rondo
