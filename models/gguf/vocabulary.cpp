#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/models/gguf/gguf.h"
#include "rondo/models/text/chat_template.h"
#include "rondo/models/text/tokenizer_spec.h"

namespace rondo::gguf {
namespace {

enum TokenType : std::int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// llama.cpp has the rules for cutting words built in, each under a name.
constexpr std::pair<std::string_view, const char*> kWordRules[] = {
    {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
     "qwen2"},
    {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
     "llama-bpe"},
    {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
     "qwen35"},
    {R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
     "tekken"}};

const char* word_rule_of(const tokens::PreTokenizer& used, const nlohmann::json& file,
                         const std::string& origin) {
  if (!used.add_prefix_space && used.splits.empty() && used.last_split) return "gpt-2";
  if (!used.add_prefix_space && used.splits.size() == 1) {
    const nlohmann::json& first = file.at("pre_tokenizer").at("pretokenizers").at(0);
    if (used.last_split && first.value("individual_digits", false)) return "smollm";
    for (const auto& [pattern, name] : kWordRules) {
      if (!used.last_split && first.value("/pattern/Regex"_json_pointer, "") == pattern)
        return name;
    }
  }
  fail(
      "{}: llama.cpp has no rule for cutting words that Rondo knows to equal this pre_tokenizer, "
      "so it writes no GGUF of this model",
      origin);
}

std::pair<std::string, std::string> parts_of(const nlohmann::json& merge) {
  if (merge.is_array()) return {merge.at(0), merge.at(1)};
  const auto& text = merge.get_ref<const std::string&>();
  return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

void describe_merges(const tokens::TokenizerSpec& spec, const std::filesystem::path& path,
                     std::int64_t vocab_size, Metadata& metadata) {
  const auto file = nlohmann::json::parse(read_file(path));
  const nlohmann::json& merges = file.at("model").at("merges");
  if (!spec.bpe.has_byte_fallback()) {
    std::vector<std::string> joined;
    for (const nlohmann::json& merge : merges)
      joined.push_back(parts_of(merge).first + ' ' + parts_of(merge).second);
    metadata.add_text("tokenizer.ggml.model", "gpt2");
    metadata.add_text("tokenizer.ggml.pre", word_rule_of(spec.pre_tokenizer, file, path));
    return metadata.add_list("tokenizer.ggml.merges", joined);
  }
  // SentencePiece merges whatever gives the token with the best score.
  std::vector<float> scores(vocab_size, -static_cast<float>(merges.size()));
  for (std::size_t rank = merges.size(); rank-- > 0;) {
    const auto [left, right] = parts_of(merges[rank]);
    if (const auto id = spec.bpe.id(left + right)) scores[*id] = -static_cast<float>(rank);
  }
  const auto prepends = spec.pre_tokenizer.metaspace.value_or(tokens::PreTokenizer::Prepend::never);
  metadata.add_text("tokenizer.ggml.model", "llama");
  metadata.add_flag(
      "tokenizer.ggml.add_space_prefix",
      spec.normal_form.prepends_metaspace || prepends != tokens::PreTokenizer::Prepend::never);
  metadata.add_list("tokenizer.ggml.scores", scores);
}

}  // namespace

std::vector<std::int32_t> stop_tokens_of(LanguageModel& model) {
  const Tokenizer tokenizer = Tokenizer::load(model.text_folder() / "tokenizer.json");
  const TokenizerConfig config = TokenizerConfig::load(model.text_folder());
  std::vector<std::int32_t> ids;
  const auto add = [&](std::optional<std::int32_t> id) {
    if (id && *id >= 0 && *id < tokenizer.size() && std::ranges::count(ids, *id) == 0)
      ids.push_back(*id);
  };
  // llama.cpp gives templates the first as their `eos_token`.
  if (const auto eos = config.special_tokens.find("eos_token"); eos != config.special_tokens.end())
    add(tokenizer.token_id(eos->second));
  if (!config.chat_templates.empty()) add(ChatTemplate(config, tokenizer, {}).end_of_turn_id());
  for (const Json& id : model.files().generation_config().value("eos_token_id", Json())) {
    if (id.is_number_integer()) add(id.get<std::int32_t>());
  }
  return ids;
}

void describe_vocabulary(LanguageModel& model, Metadata& metadata, const Log& log) {
  const std::filesystem::path path = model.text_folder() / "tokenizer.json";
  const tokens::TokenizerSpec spec = tokens::read_tokenizer_spec(path);
  const Tokenizer tokenizer = Tokenizer::load(path);
  const TokenizerConfig config = TokenizerConfig::load(model.text_folder());
  const std::int64_t size = model.config().vocab_size;
  RONDO_CHECK(tokenizer.size() <= size,
              "{} has {} tokens, and the model only {}. Do the two belong together?", path.string(),
              tokenizer.size(), size);

  std::vector<std::string> texts(size);
  std::vector<std::int32_t> types(size);
  for (std::int32_t id = 0; id < size; ++id) {
    const std::string_view text = id < spec.bpe.size() ? spec.bpe.token(id) : "";
    const bool is_byte =
        spec.bpe.has_byte_fallback() && text.size() == 6 && text.starts_with("<0x");
    texts[id] = text.empty() ? fmt::format("[PAD{}]", id) : text;
    types[id] = text.empty() ? kUnused : is_byte ? kByte : kNormal;
  }
  for (const tokens::AddedToken& token : spec.added_tokens) {
    texts[token.id] = token.content;
    types[token.id] = token.content == "<unk>" ? kUnknown : token.special ? kControl : kUserDefined;
  }
  metadata.add_list("tokenizer.ggml.tokens", texts);
  metadata.add_list("tokenizer.ggml.token_type", types);
  describe_merges(spec, path, size, metadata);

  const std::vector<std::int32_t> stops = stop_tokens_of(model);
  constexpr std::array kStopKeys = {"eos", "eot", "eom"};
  for (std::size_t i = 0; i < std::min(stops.size(), kStopKeys.size()); ++i)
    metadata.add_count(fmt::format("tokenizer.ggml.{}_token_id", kStopKeys[i]), stops[i]);
  if (stops.size() > kStopKeys.size() && log.warning)
    log.warning(fmt::format("GGUF holds three stop tokens, so llama.cpp may not stop at {}",
                            texts[stops.back()]));
  std::optional<std::int32_t> bos =
      spec.prefix.empty() ? std::nullopt : std::optional(spec.prefix.front());
  if (const auto named = config.special_tokens.find("bos_token");
      !bos && named != config.special_tokens.end())
    bos = tokenizer.token_id(named->second);
  if (bos || !stops.empty())
    metadata.add_count("tokenizer.ggml.bos_token_id", bos ? *bos : stops.back());
  metadata.add_flag("tokenizer.ggml.add_bos_token", !spec.prefix.empty());
  metadata.add_flag("tokenizer.ggml.add_eos_token", false);
  for (const auto& [name, source] : config.chat_templates)
    metadata.add_text("tokenizer.chat_template" + (name == "default" ? "" : '.' + name),
                      source.text);
}

}  // namespace rondo::gguf
