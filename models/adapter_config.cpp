#include "rondo/models/adapter_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "rondo/core/check.h"
#include "rondo/models/settings.h"

namespace rondo {
namespace {

constexpr std::int64_t kMaxRank = 1 << 14;

bool matches(const tokens::Pattern& pattern, std::string_view name) {
  bool is_found = false;
  pattern.for_each_match(name, [&](ByteRange /*match*/) { is_found = true; });
  return is_found;
}

// Names are ASCII, and the pattern's own \w would not be Python's.
std::string spell_word_characters(std::string_view python) {
  std::string spelt;
  bool is_in_class = false;
  for (std::size_t i = 0; i < python.size(); ++i) {
    const std::string_view item = python.substr(i, python[i] == '\\' ? 2 : 1);
    i += item.size() - 1;
    if (item == "[" || item == "]") is_in_class = item == "[";
    spelt += item != "\\w" ? item : is_in_class ? "A-Za-z0-9_" : "[A-Za-z0-9_]";
  }
  return spelt;
}

// For whole names.
tokens::Pattern compile(const Settings& settings, const char* key, const std::string& python) {
  try {
    return tokens::Pattern(fmt::format(R"(\A(?:{})\z)", spell_word_characters(python)));
  } catch (const InputError& error) {
    settings.refuse(key, error.what());
  }
}

std::vector<std::string> read_names(const Settings& settings, const char* key) {
  const Json* list = settings.find(key);
  if (list == nullptr) return {};
  const auto is_name = [](const Json& name) { return name.is_string() && !is_blank(name); };
  if (!list->is_array() || !std::all_of(list->begin(), list->end(), is_name))
    settings.refuse(key, "expected a list of names");
  return list->get<std::vector<std::string>>();
}

void refuse_other_methods(const Settings& settings) {
  if (settings.text("peft_type") != "LORA")
    settings.refuse("peft_type", "Rondo reads only LORA adapters");
  if (settings.text("task_type", "CAUSAL_LM") != "CAUSAL_LM")
    settings.refuse("task_type", "Rondo reads only adapters for CAUSAL_LM");
  const char* remedy = "Rondo implements only plain LoRA. Merge the adapter with PEFT.";
  if (settings.text("bias", "none") != "none") settings.refuse("bias", remedy);
  for (const char* key : {"use_dora", "lora_bias", "use_qalora", "layer_replication", "use_bdlora",
                          "trainable_token_indices", "alora_invocation_tokens", "arrow_config"}) {
    const Json* value = settings.find(key);
    if (value != nullptr && *value != false && !value->empty()) settings.refuse(key, remedy);
  }
  for (const auto& [key, value] : settings.json().items()) {  // a later PEFT's variants
    if (key.starts_with("use_") && key != "use_rslora" && value == true)
      settings.refuse(key, remedy);
  }
  const Json* start = settings.find("init_lora_weights");
  if (start != nullptr && start->is_string() && *start != "gaussian" && *start != "eva" &&
      *start != "orthogonal") {
    settings.refuse("init_lora_weights",
                    "such an adapter goes with changed base weights. Have PEFT convert it to plain "
                    "LoRA, with path_initial_model_for_weight_conversion.");
  }
}

std::array<int, 3> read_version(const std::string& text) {
  std::array<int, 3> version{};
  const char* next = text.data();
  const char* end = next + text.size();
  for (int& part : version) {
    next = std::from_chars(next, end, part).ptr;
    next += next != end ? 1 : 0;
  }
  return version;
}

}  // namespace

AdapterConfig::AdapterConfig(Json json, const std::string& origin) : json_(std::move(json)) {
  const Settings settings(json_, origin + ": ");
  refuse_other_methods(settings);
  const auto read_rank = [](const Settings& from, std::string_view key) {
    const std::int64_t rank = from.count(key, 8);
    if (rank > kMaxRank) from.refuse(key, fmt::format("expected at most {}", kMaxRank));
    return rank;
  };
  rank_ = read_rank(settings, "r");
  alpha_ = settings.number("lora_alpha", 8);
  dropout_ = settings.number("lora_dropout", 0);
  if (dropout_ >= 1) settings.refuse("lora_dropout", "expected less than 1");
  is_rank_stabilized_ = settings.flag("use_rslora", false);
  version_ = read_version(settings.text("peft_version", ""));

  const auto read_selection = [&](const char* key) -> Selection {
    const Json* value = settings.find(key);
    if (value == nullptr || !value->is_string()) return {{}, read_names(settings, key)};
    return {compile(settings, key, *value == "all-linear" ? ".*" : value->get<std::string>()), {}};
  };
  modules_ = read_selection("target_modules");
  excluded_ = read_selection("exclude_modules");
  parameters_.endings = read_names(settings, "target_parameters");
  if (settings.find("target_modules") == nullptr && parameters_.endings.empty())
    modules_.endings = {"q_proj", "v_proj"};  // PEFT's default for these families
  whole_ = read_names(settings, "modules_to_save");
  if (const Json* blocks = settings.find("layers_to_transform")) {
    for (const Json& block : *blocks) {
      if (!block.is_number_unsigned())
        settings.refuse("layers_to_transform", "expected blocks' numbers");
      chosen_blocks_.push_back(fmt::format("model.layers.{}.", block.dump()));
    }
  }
  for (const bool is_rank : {true, false}) {
    const char* key = is_rank ? "rank_pattern" : "alpha_pattern";
    const Settings section = settings.section(key);
    for (const auto& [ending, value] : section.json().items()) {
      (is_rank ? ranks_ : alphas_)
          .emplace_back(
              compile(settings, key, fmt::format(R"((?:.*\.)?(?:{}))", ending)),
              is_rank ? static_cast<double>(read_rank(section, ending)) : section.number(ending));
    }
  }
}

AdapterConfig AdapterConfig::read(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kAdapterConfig;
  return {read_json_object(path), path.string()};
}

std::string AdapterConfig::summary() const {
  std::set<std::string> targets;
  if (modules_.pattern) targets.insert(json_["target_modules"].get<std::string>());
  for (const std::string& name : modules_.endings) targets.insert(name.substr(name.rfind('.') + 1));
  if (!parameters_.endings.empty()) targets.insert("experts");
  return fmt::format("LoRA of rank {}, alpha {} and dropout {} on {}{}{}", rank_, alpha_, dropout_,
                     fmt::join(targets, ", "), whole_.empty() ? "" : ", and all of ",
                     fmt::join(whole_, ", "));
}

bool AdapterConfig::Selection::has(std::string_view name) const {
  if (pattern) return matches(*pattern, name);
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    return name == ending || name.ends_with('.' + ending);
  });
}

bool AdapterConfig::has_whole(std::string_view name) const {
  const std::string path = fmt::format(".{}.", name);
  return std::ranges::any_of(whole_, [&](const std::string& module) {
    return path.find(fmt::format(".{}.", module)) != std::string::npos;
  });
}

// PEFT applies that choice only to a name of which the list has just the end.
bool AdapterConfig::is_in_chosen_block(const std::string& name) const {
  return chosen_blocks_.empty() || std::ranges::count(modules_.endings, name) > 0 ||
         std::ranges::any_of(chosen_blocks_,
                             [&](const std::string& block) { return name.starts_with(block); });
}

LowRank AdapterConfig::low_rank_of(const std::string& name) const {
  const auto value_of = [&](const Exceptions& exceptions, double usual) {
    for (const auto& [pattern, value] : exceptions) {
      if (matches(pattern, name)) return value;
    }
    return usual;
  };
  const double rank = value_of(ranks_, static_cast<double>(rank_));
  return {static_cast<std::int64_t>(rank),
          value_of(alphas_, alpha_) / (is_rank_stabilized_ ? std::sqrt(rank) : rank)};
}

std::optional<LowRank> AdapterConfig::of_module(const std::string& name) const {
  if (!modules_.has(name) || excluded_.has(name) || has_whole(name) || !is_in_chosen_block(name))
    return std::nullopt;
  return low_rank_of(name);
}

std::optional<ExpertLowRank> AdapterConfig::of_experts(const std::string& module,
                                                       ExpertMatrix matrix,
                                                       bool inputs_first) const {
  const auto name = [&](ExpertMatrix which) { return module + '.' + name_of(which); };
  if (!parameters_.has(name(matrix))) return std::nullopt;
  // PEFT wraps the module once for each, so the first ends up inside.
  const bool is_inner =
      matrix == ExpertMatrix::gate_up && parameters_.has(name(ExpertMatrix::down));
  // Up to 0.18 it took every stack for [experts, in, out], and 0.19.0 got both kinds backwards.
  constexpr std::array kBackwards = {0, 19, 0};
  const bool is_swapped = version_ == kBackwards || (version_ < kBackwards && !inputs_first);
  return ExpertLowRank{low_rank_of(name(matrix)), is_inner ? "base_layer." : "", is_swapped};
}

}  // namespace rondo
