#include "rondo/models/text/tokenizer_spec.h"

#include <algorithm>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/models/text/tokenizer_json.h"

namespace rondo::tokens {
namespace {

/// Runs `read`, and puts `where` before the message of whatever goes wrong.
template <class Read>
auto within(std::string_view where, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    fail("{}: {}", where, error.what());
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail("{}: {}", where, cause.substr(cause.find("] ") + 2));
  }
}

/// `object[key]`, or `fallback` if that is missing or null.
template <class T>
T option(const Json& object, const char* key, T fallback) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return fallback;
  return within(key, [&] { return found->get<T>(); });
}

std::string type_of(const Json& step) { return step.at("type").get<std::string>(); }

[[noreturn]] void refuse_type(const Json& step, std::string_view supported) {
  fail("the type '{}' is not supported, only {}", type_of(step), supported);
}

/// The steps of a component, with each Sequence replaced by its list `key`.
std::vector<Json> steps_of(const Json& component, const char* key) {
  if (component.is_null()) return {};
  if (type_of(component) != "Sequence") return {component};
  std::vector<Json> steps;
  for (const Json& member : component.at(key)) {
    for (Json& step : steps_of(member, key)) steps.push_back(std::move(step));
  }
  return steps;
}

Bpe read_model(const Json& model, BpeTables tables) {
  RONDO_CHECK(model.is_object(), "expected an object, found {}", model.type_name());
  // GPT-2's own file gives no type.
  if (model.contains("type") && type_of(model) != "BPE") refuse_type(model, "BPE");
  RONDO_CHECK(!tables.vocabulary.empty() && option(model, "merges", Json()).is_array(),
              "expected an object 'vocab' and a list 'merges'");
  RONDO_CHECK(option(model, "dropout", 0.0) == 0, "dropout is not supported; set it to null");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    RONDO_CHECK(option(model, key, std::string()).empty(), "{} is not supported", key);
  }
  tables.ignore_merges = option(model, "ignore_merges", false);
  tables.has_byte_fallback = option(model, "byte_fallback", false);
  Bpe bpe(std::move(tables));
  RONDO_CHECK(bpe.has_every_byte() || !bpe.has_byte_fallback(),
              "byte_fallback needs the tokens <0x00> to <0xFF>, and the vocabulary lacks some");
  RONDO_CHECK(bpe.has_every_byte() || option(model, "unk_token", Json()).is_null(),
              "unk_token is not supported where the vocabulary lacks some bytes");
  return bpe;
}

bool replaces(const Json& step, std::string_view from, std::string_view to) {
  return type_of(step) == "Replace" && step.at("pattern") == Json{{"String", from}} &&
         step.at("content") == to;
}

NormalForm read_normalizer(const Json& component) {
  NormalForm form;
  for (const Json& step : steps_of(component, "normalizers")) {
    if (type_of(step) == "NFC") {
      form.is_nfc = true;
    } else if (replaces(step, " ", kMetaspace)) {
      form.replaces_spaces = true;
    } else if (type_of(step) == "Prepend" && step.at("prepend") == kMetaspace &&
               !form.prepends_metaspace) {
      form.prepends_metaspace = true;
    } else {
      refuse_type(step, "NFC, and the Prepend and Replace of SentencePiece's spaces");
    }
  }
  RONDO_CHECK(!form.is_nfc || (!form.prepends_metaspace && !form.replaces_spaces),
              "NFC beside Prepend or Replace is not supported");
  return form;
}

PreTokenizer::Split read_split(const Json& step) {
  const Json& pattern = step.at("pattern");
  PreTokenizer::Split split{pattern.contains("String")
                                ? Pattern::literal(pattern.at("String").get<std::string>())
                                : Pattern(pattern.at("Regex").get<std::string>())};
  const auto behavior = step.at("behavior").get<std::string>();
  RONDO_CHECK(behavior == "Isolated" || behavior == "Removed",
              "the Split behavior '{}' is not supported, only Isolated and Removed", behavior);
  if (behavior == "Removed") {
    split.keep_matches = option(step, "invert", false);
    split.keep_rest = !split.keep_matches;
  }
  return split;
}

// For a model with byte_fallback.
PreTokenizer read_metaspace(const Json& component) {
  using Prepend = PreTokenizer::Prepend;
  PreTokenizer result;
  for (const Json& step : steps_of(component, "pretokenizers")) {
    if (type_of(step) != "Metaspace" || result.metaspace)
      refuse_type(step, "one Metaspace, beside byte_fallback");
    RONDO_CHECK(step.at("replacement") == kMetaspace, "Metaspace's replacement must be U+2581");
    const auto scheme = option(step, "prepend_scheme", std::string("always"));
    RONDO_CHECK(scheme == "always" || scheme == "first" || scheme == "never",
                "the prepend_scheme '{}' is not supported", scheme);
    result.metaspace = scheme == "never" || !option(step, "add_prefix_space", true) ? Prepend::never
                       : scheme == "first"                                          ? Prepend::first
                                           : Prepend::always;
    if (option(step, "split", true)) result.splits.push_back(PreTokenizer::metaspace_words());
  }
  return result;
}

PreTokenizer read_pre_tokenizer(const Json& component) {
  PreTokenizer result;
  bool byte_level = false;
  for (const Json& step : steps_of(component, "pretokenizers")) {
    const std::string type = type_of(step);
    RONDO_CHECK(!byte_level, "'{}' after ByteLevel is not supported", type);
    if (type == "Split") {
      result.splits.push_back(read_split(step));
    } else if (type == "Digits") {
      result.splits.push_back(PreTokenizer::digits(option(step, "individual_digits", false)));
    } else if (type == "ByteLevel") {
      byte_level = true;
      result.add_prefix_space = option(step, "add_prefix_space", true);
      if (option(step, "use_regex", true)) result.last_split = PreTokenizer::gpt2_words();
    } else {
      refuse_type(step, "Split, Digits and ByteLevel");
    }
  }
  RONDO_CHECK(byte_level,
              "there is no ByteLevel step, and only byte-level BPE, or BPE with byte_fallback, is "
              "supported");
  return result;
}

void read_decoder(const Json& component, TokenizerSpec& spec) {
  for (const Json& step : steps_of(component, "decoders")) {
    const std::string type = type_of(step);
    if (!spec.bpe.has_byte_fallback()) {
      if (type != "ByteLevel") refuse_type(step, "ByteLevel");
    } else if (type == "Strip" && step.at("content") == " " && step.at("stop") == 0 &&
               step.at("start") <= 1) {
      spec.strips_first_space = step["start"] == 1;
    } else if (type != "ByteFallback" && type != "Fuse" && !replaces(step, kMetaspace, " ")) {
      refuse_type(step, "the Replace and Strip of SentencePiece's spaces, ByteFallback and Fuse");
    }
  }
}

void read_post_processor(const Json& component, TokenizerSpec& spec) {
  for (const Json& step : steps_of(component, "processors")) {
    if (type_of(step) == "ByteLevel") continue;  // It changes no id.
    if (type_of(step) != "TemplateProcessing")
      refuse_type(step, "TemplateProcessing and ByteLevel");
    std::vector<std::int32_t> before;
    int sequences = 0;
    for (const Json& item : step.at("single")) {
      if (item.contains("Sequence")) {
        ++sequences;
        continue;
      }
      const auto name = item.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        (sequences == 0 ? before : spec.suffix).push_back(id.get<std::int32_t>());
      }
    }
    RONDO_CHECK(sequences == 1, "the template 'single' must hold the sequence once");
    spec.prefix.insert(spec.prefix.begin(), before.begin(), before.end());
  }
}

/// Adds tokens, or updates those that are there. Like `tokenizers`, this ignores the ids in the
/// file: a token has its id in the vocabulary, or else the next free one.
void read_added_tokens(const Json& entries, TokenizerSpec& spec) {
  std::unordered_map<std::string, std::size_t> places;
  std::int32_t next_id = spec.bpe.token_count();
  for (const AddedToken& token : spec.added_tokens) {
    places.emplace(token.content, places.size());
    next_id = std::max(next_id, token.id + 1);
  }
  for (const Json& entry : entries) {
    const bool special = option(entry, "special", false);
    AddedToken token{.content = entry.at("content").get<std::string>(),
                     .single_word = option(entry, "single_word", false),
                     .lstrip = option(entry, "lstrip", false),
                     .rstrip = option(entry, "rstrip", false),
                     .normalized = option(entry, "normalized", !special),
                     .special = special};
    if (token.content.empty()) continue;
    const auto [place, is_new] = places.emplace(token.content, places.size());
    if (is_new) {
      token.id = spec.bpe.id(token.content).value_or(next_id);
      next_id = std::max(next_id, token.id + 1);
      spec.added_tokens.push_back(std::move(token));
    } else {
      token.id = spec.added_tokens[place->second].id;
      spec.added_tokens[place->second] = std::move(token);
    }
  }
}

TokenizerSpec read_tokenizer_json(std::string_view text) {
  BpeTables tables;
  const Json root = parse_tokenizer_json(text, tables);
  const auto section = [&](const char* key, const auto& read) {
    return within(key, [&] { return read(option(root, key, Json())); });
  };
  TokenizerSpec spec{
      section("model", [&](const Json& model) { return read_model(model, std::move(tables)); })};
  spec.normal_form = section("normalizer", read_normalizer);
  spec.pre_tokenizer =
      section("pre_tokenizer", spec.bpe.has_byte_fallback() ? read_metaspace : read_pre_tokenizer);
  section("decoder", [&](const Json& value) { read_decoder(value, spec); });
  section("post_processor", [&](const Json& value) { read_post_processor(value, spec); });
  section("added_tokens", [&](const Json& value) { read_added_tokens(value, spec); });
  return spec;
}

/// The ways in which transformers 5 lets tokenizer_config.json overrule tokenizer.json.
void apply_config(const Json& config, bool ignores_class, TokenizerSpec& spec) {
  within("added_tokens_decoder", [&] {
    const Json entries = option(config, "added_tokens_decoder", Json::object());
    // Keys are decimal ids, so shorter ones come first.
    std::map<std::pair<std::size_t, std::string>, Json> by_id;
    for (const auto& entry : entries.items()) {
      by_id[{entry.key().size(), entry.key()}] = entry.value();
    }
    Json ordered = Json::array();
    for (auto& entry : by_id) ordered.push_back(std::move(entry.second));
    read_added_tokens(ordered, spec);
  });

  // These classes build their own pre-tokenizers, which costs SmolLM2 its Digits step.
  const auto name = ignores_class ? "" : option(config, "tokenizer_class", std::string());
  if (spec.bpe.has_byte_fallback()) {
    if (name != "LlamaTokenizer" && name != "LlamaTokenizerFast") return;
    using Prepend = PreTokenizer::Prepend;
    spec.strips_first_space = option(config, "add_prefix_space", true);
    spec.normal_form = {};
    spec.pre_tokenizer = {.metaspace = !spec.strips_first_space          ? Prepend::never
                                       : option(config, "legacy", false) ? Prepend::always
                                                                         : Prepend::first};
  } else if (name == "GPT2Tokenizer" || name == "GPT2TokenizerFast") {
    spec.normal_form = {};
    spec.pre_tokenizer = {.add_prefix_space = option(config, "add_prefix_space", false),
                          .last_split = PreTokenizer::gpt2_words()};
  }
}

// For Mistral, transformers takes tokenizer.json as it is, whatever class is named.
bool is_mistral(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  return std::filesystem::exists(path) &&
         read_json_object(path).value("model_type", Json()) == "mistral";
}

}  // namespace

TokenizerSpec read_tokenizer_spec(const std::filesystem::path& path) {
  RONDO_CHECK(std::filesystem::exists(path) ||
                  !std::filesystem::exists(path.parent_path() / "tokenizer.model"),
              "{} is missing, and Rondo does not read tokenizer.model. To convert it, have "
              "transformers load the tokenizer and save it.",
              path.string());
  const std::string text = read_file(path);
  TokenizerSpec spec = within(path.string(), [&] { return read_tokenizer_json(text); });
  const std::filesystem::path config_path = path.parent_path() / "tokenizer_config.json";
  if (std::filesystem::exists(config_path)) {
    const Json config = read_json_object(config_path);
    const bool ignores_class = is_mistral(path.parent_path());
    within(config_path.string(), [&] { apply_config(config, ignores_class, spec); });
  }
  return spec;
}

}  // namespace rondo::tokens
