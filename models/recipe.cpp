#include "rondo/models/recipe.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "rondo/core/check.h"
#include "rondo/models/adapter_files.h"
#include "rondo/models/decoder.h"
#include "rondo/models/families.h"
#include "rondo/models/hub/folder.h"
#include "rondo/models/model_files.h"
#include "rondo/models/new_tokens.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::int64_t kMaxRank = 4096;
// The first whose layout for experts is today's.
constexpr const char* kPeftVersion = "0.19.1";

Names expand_targets(const std::vector<std::string>& given, const DecoderConfig& config) {
  Names attention = {"q_proj", "k_proj", "v_proj", "o_proj"};
  if (config.has_linear_blocks())
    attention.insert({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"});
  const Names mlp = {"gate_proj", "up_proj", "down_proj"};
  const bool is_mixture = config.blocks_with_experts() > 0;
  Names targets;
  for (const std::string& name :
       given.empty() ? std::vector<std::string>{is_mixture ? "attention" : "all"} : given) {
    const bool is_all = name == "all" || name == "all-linear";
    Names own;
    if (is_all || name == "attention") own = attention;
    if (is_all || name == "mlp") own.insert(mlp.begin(), mlp.end());
    if (name == "gate_up_proj") own = {"gate_proj", "up_proj"};
    if (attention.contains(name) || mlp.contains(name)) own = {name};
    RONDO_CHECK(name != "lm_head" && name != "embed_tokens",
                "--lora-targets has {0}, which is trained only whole. Use --train-modules {0}.",
                name);
    RONDO_CHECK(!own.empty(),
                "--lora-targets has '{}', which is no projection of this model. Expected {}, "
                "gate_proj, up_proj, down_proj, attention, mlp or all.",
                name, fmt::join(attention, ", "));
    targets.merge(own);
  }
  RONDO_CHECK(!is_mixture || targets.contains("gate_proj") == targets.contains("up_proj"),
              "--lora-targets: an expert's gate_proj and up_proj are one matrix to PEFT. Give both "
              "or neither.");
  return targets;
}

void add_targets(const Names& targets, const DecoderConfig& config, Json& json) {
  const std::int64_t sparse = config.blocks_with_experts();
  Json& modules = json["target_modules"] = Json::array();
  Json parameters;
  for (const std::string& name : targets) {
    const bool is_mlp = name == "gate_proj" || name == "up_proj" || name == "down_proj";
    if (!is_mlp || sparse == 0) {
      modules.push_back(name);
      continue;
    }
    // By their full names, or PEFT would take them for the experts'.
    for (std::size_t i = 0; i < config.blocks.size(); ++i) {
      if (!config.blocks[i].has_experts)
        modules.push_back(fmt::format("model.layers.{}.mlp.{}", i, name));
      if (config.experts.shared_width > 0)
        modules.push_back(fmt::format("model.layers.{}.mlp.shared_expert.{}", i, name));
    }
    if (name != "gate_proj")
      parameters.push_back(name == "up_proj" ? "mlp.experts.gate_up_proj"
                                             : "mlp.experts.down_proj");
  }
  json["target_parameters"] = parameters;
}

Names whole_modules(const std::vector<std::string>& given, const DecoderConfig& config) {
  Names names(given.begin(), given.end());
  if (names.empty()) return names;
  const std::vector<NamedParameter> all = Decoder(config, DType::fp32).named_parameters(false);
  bool has_tied = false;
  for (const std::string& name : names) {
    bool is_found = false;
    for (const NamedParameter& named : all) {
      if (('.' + named.name).find('.' + name + '.') == std::string::npos) continue;
      is_found = true;
      has_tied |= config.tied_head && (named.name == kEmbeddingName || named.name == kHeadName);
      RONDO_CHECK(
          named.name.find(".experts.") == std::string::npos,
          "--train-modules has {}, which holds experts. Adapt those with --lora-targets, or "
          "train without LoRA.",
          name);
    }
    RONDO_CHECK(is_found,
                "--train-modules has '{}', which is no module of this model. Expected a name such "
                "as embed_tokens, lm_head, norm or input_layernorm.",
                name);
  }
  if (names.erase("norm") > 0) names.insert("model.norm");  // see add_other_norms
  if (has_tied) names.insert({"embed_tokens", "lm_head"});
  return names;
}

AdapterConfig new_adapter(const Recipe& recipe, const DecoderConfig& config) {
  const LoraOptions& lora = recipe.lora;
  const double alpha = lora.alpha.value_or(2.0 * static_cast<double>(lora.rank));
  Json json = {{"peft_type", "LORA"},
               {"peft_version", kPeftVersion},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", recipe.model.substr(0, recipe.model.find('@'))},
               {"inference_mode", true},
               {"r", static_cast<std::uint64_t>(lora.rank)},
               {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
               {"lora_dropout", lora.dropout.value_or(0)},
               {"bias", "none"}};
  add_targets(expand_targets(lora.targets, config), config, json);
  const Names whole = whole_modules(lora.train_modules, config);
  json["modules_to_save"] = whole.empty() ? Json() : Json(whole);
  return {std::move(json), "the LoRA options"};
}

void check_agreement(const Recipe& recipe, const DecoderConfig& config, const Json& stored) {
  const LoraOptions& lora = recipe.lora;
  const auto check = [&](const char* flag, const char* key, Json given) {
    Json own = stored.value(key, Json());
    for (Json* side : {&given, &own}) {
      if (side->is_array()) std::sort(side->begin(), side->end());
      if (side->empty()) *side = nullptr;
    }
    RONDO_CHECK(given == own,
                "{} does not agree with {}, whose `{}` is {:.200}. Leave the flag out.", flag,
                (recipe.adapter / kAdapterConfig).string(), key, own.dump());
  };
  if (lora.rank > 0) check("--lora-rank", "r", lora.rank);
  if (lora.alpha) check("--lora-alpha", "lora_alpha", *lora.alpha);
  if (!lora.train_modules.empty())
    check("--train-modules", "modules_to_save", whole_modules(lora.train_modules, config));
  if (lora.targets.empty()) return;
  Json wanted;
  add_targets(expand_targets(lora.targets, config), config, wanted);
  for (const char* key : {"target_modules", "target_parameters"})
    check("--lora-targets", key, wanted[key]);
}

std::string last_name_of(const std::string& model) {
  std::error_code error;
  const fs::path path = fs::exists(model, error) ? fs::weakly_canonical(model, error)
                                                 : fs::path(model.substr(0, model.find('@')));
  return (path.has_filename() ? path : path.parent_path()).filename();
}

void grow_vocabulary(std::int64_t size, DecoderConfig& config) {
  if (size > config.vocab_size)
    config.tuning.stored_vocab_size = std::exchange(config.vocab_size, size);
}

// To older versions of PEFT, "norm" is every module whose name ends with those letters.
void add_other_norms(const StoredAdapter& weights, Json& json) {
  const auto modules = json.find("modules_to_save");
  if (modules == json.end() || std::count(modules->begin(), modules->end(), Json("norm")) == 0 ||
      weights.find("model.layers.0.input_layernorm.weight") == nullptr)
    return;
  for (const char* name : {"input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"})
    modules->push_back(name);
}

AdapterConfig stored_adapter(const Recipe& recipe, DecoderConfig& config, const Log& log) {
  check_model_folder(recipe.adapter);
  const AdapterConfig stored = AdapterConfig::read(recipe.adapter);
  Json json = stored.json();
  check_agreement(recipe, config, json);
  const StoredAdapter weights(recipe.adapter);
  add_other_norms(weights, json);
  if (recipe.lora.dropout) json["lora_dropout"] = *recipe.lora.dropout;

  const bool has_embedding = stored.has_whole(kEmbeddingName);
  const bool has_head = stored.has_whole(kHeadName);
  if (config.tied_head && has_embedding != has_head &&
      json.value("ensure_weight_tying", Json()) == true) {
    json["modules_to_save"].push_back(has_head ? "embed_tokens" : "lm_head");
  } else if (config.tied_head) {
    config.tuning.unties_head =
        has_embedding != has_head || (has_head && !weights.suits_tied_head());
  }
  for (const char* name : {"tokenizer.json", "chat_template.jinja"}) {
    if (!log.warning || has_tokenizer(recipe.adapter) || !fs::exists(recipe.adapter / name))
      continue;
    log.warning(
        fmt::format("{} is not used without both tokenizer.json and tokenizer_config.json beside "
                    "it. The base's is.",
                    (recipe.adapter / name).string()));
  }
  // It was trained with added tokens.
  if (const StoredTensor* table = weights.find(kEmbeddingName);
      table != nullptr && table->shape.size() == 2 && has_embedding && has_head &&
      has_tokenizer(recipe.adapter))
    grow_vocabulary(table->shape[0], config);
  // Models of one shape, such as a base and its tuned version, differ only by name.
  const Json base = json.value("base_model_name_or_path", Json());
  if (base.is_string() && !is_blank(base) && log.warning &&
      last_name_of(base) != last_name_of(recipe.model)) {
    log.warning(fmt::format("{} was made for {:.200}, and is applied to {}",
                            recipe.adapter.string(), base.get<std::string>(), recipe.model));
  }
  return {std::move(json), (recipe.adapter / kAdapterConfig).string()};
}

}  // namespace

bool is_given(const LoraOptions& lora) {
  return lora.rank != 0 || lora.alpha || lora.dropout || !lora.targets.empty() ||
         !lora.train_modules.empty();
}

void check_recipe(const Recipe& recipe) {
  const LoraOptions& lora = recipe.lora;
  const bool has_adapter = lora.rank != 0 || !recipe.adapter.empty();
  RONDO_CHECK(lora.rank >= 0 && lora.rank <= kMaxRank, "--lora-rank must be from 1 to {}",
              kMaxRank);
  RONDO_CHECK(has_adapter || !is_given(lora),
              "--lora-alpha, --lora-dropout, --lora-targets and --train-modules need --lora-rank");
  RONDO_CHECK(lora.alpha.value_or(1) > 0 && lora.alpha.value_or(1) <= 1e6,
              "--lora-alpha must be above 0, and at most a million");
  RONDO_CHECK(lora.dropout.value_or(0) >= 0 && lora.dropout.value_or(0) < 1,
              "--lora-dropout must be at least 0 and below 1");
  RONDO_CHECK(
      recipe.quantize == Quantize::none || has_adapter || recipe.is_frozen,
      "--quantize is for a frozen base, so training with it needs --lora-rank or --adapter");
  RONDO_CHECK(recipe.add_tokens.empty() || (recipe.adapter.empty() && !recipe.is_frozen),
              "--add-tokens is for training a model, or a new adapter. Merge --adapter first.");
  std::error_code error;
  if (recipe.adapter.empty() || fs::exists(recipe.adapter / kAdapterConfig, error)) return;
  RONDO_CHECK(!fs::exists(recipe.adapter / "adapter" / kAdapterConfig, error),
              "{} has no {}. Look for the adapter in {}.", recipe.adapter.string(), kAdapterConfig,
              (recipe.adapter / "adapter").string());
  fail("{} is no folder with an {}. Check the path given to --adapter.", recipe.adapter.string(),
       kAdapterConfig);
}

DecoderConfig read_tuned_config(const fs::path& folder, const Recipe& recipe, const Log& log) {
  check_recipe(recipe);
  DecoderConfig config = read_decoder_config(folder);
  Tuning& tuning = config.tuning;
  if (!recipe.adapter.empty()) {
    tuning.adapter = std::make_shared<AdapterConfig>(stored_adapter(recipe, config, log));
  } else if (recipe.lora.rank > 0) {
    tuning.adapter = std::make_shared<AdapterConfig>(new_adapter(recipe, config));
  }
  if (!recipe.add_tokens.empty()) {
    RONDO_CHECK(!tuning.adapter || (tuning.adapter->has_whole(kEmbeddingName) &&
                                    tuning.adapter->has_whole(kHeadName)),
                "new tokens' rows must be trained, so with LoRA, --add-tokens needs "
                "--train-modules embed_tokens,lm_head");
    tuning.new_tokens = read_new_tokens(recipe.add_tokens, folder, log);
    grow_vocabulary(tuning.new_tokens.first_id + std::ssize(tuning.new_tokens.texts), config);
  }
  tuning.is_frozen = recipe.is_frozen;
  tuning.uses_nf4 = recipe.quantize == Quantize::nf4;
  if (tuning.adapter || tuning.uses_nf4 || recipe.stays_narrow) {
    const DType declared = declared_dtype_of(folder);
    if (declared != DType::fp32) tuning.narrow_dtype = declared;
  }
  return config;
}

fs::path text_folder_of(const fs::path& folder, const Recipe& recipe) {
  const bool has_own = !recipe.adapter.empty() && has_tokenizer(recipe.adapter);
  return fs::absolute(has_own ? recipe.adapter : folder);
}

}  // namespace rondo
