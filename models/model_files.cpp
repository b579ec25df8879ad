#include "rondo/models/model_files.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/numeric.h"
#include "rondo/core/safetensors.h"
#include "rondo/models/composite.h"
#include "rondo/models/hub/cache.h"
#include "rondo/models/new_tokens.h"
#include "rondo/models/rope.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kNamedTemplates = "additional_chat_templates";
constexpr const char* kFiles[] = {kConfig,
                                  kGenerationConfig,
                                  "tokenizer.json",
                                  "tokenizer_config.json",
                                  "chat_template.jinja",
                                  "special_tokens_map.json",
                                  "added_tokens.json",
                                  "vocab.json",
                                  "merges.txt",
                                  "tokenizer.model",
                                  "preprocessor_config.json",
                                  "video_preprocessor_config.json"};

constexpr std::pair<DType, const char*> kTorchNames[] = {
    {DType::fp32, "float32"}, {DType::bf16, "bfloat16"}, {DType::fp16, "float16"}};

std::string text_of(const Json& json) { return json.dump(2) + '\n'; }

bool may_be_read(const fs::path& name) {
  return name.extension() == ".safetensors" || name.extension() == ".jinja" ||
         name == "model.safetensors.index.json" || name == "adapter_config.json" ||
         name == kNamedTemplates || std::ranges::count(kFiles, name.native()) > 0;
}

// In a model's own store, or in the one that a whole cache shares: blobs/XX/HASH.
bool is_hub_blob(const fs::path& file) {
  constexpr std::size_t kHashDigits = 64;
  const fs::path parent = file.parent_path().filename();
  const fs::path above = file.parent_path().parent_path().filename();
  return (parent == "blobs" && above.native().starts_with("models--")) ||
         (above == "blobs" && hub::is_hex(file.filename().native(), kHashDigits));
}

void check_entry(const fs::path& entry, const fs::path& root) {
  std::error_code broken;  // reading it says so
  const fs::path target = fs::canonical(entry, broken);
  if (broken) return;
  RONDO_CHECK(fs::is_regular_file(target) || fs::is_directory(target),
              "{} is no plain file, so it is not read. Replace it with one.", entry.string());
  const char* trust = std::getenv("RONDO_TRUST_LINKS");
  RONDO_CHECK(
      *target.lexically_relative(root).begin() != ".." || is_hub_blob(target) ||
          (trust != nullptr && std::string_view(trust) == "1"),
      "{} leads outside the model's folder, to {}. Copy that file into the folder, or if you "
      "made the link yourself, set RONDO_TRUST_LINKS=1.",
      entry.string(), target.string());
}

}  // namespace

void check_model_folder(const fs::path& folder) {
  const fs::path root = fs::canonical(folder);
  std::error_code absent;
  for (const fs::path& part : {folder, folder / kNamedTemplates}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(part, absent)) {
      if (may_be_read(entry.path().filename())) check_entry(entry, root);
    }
  }
  // An index may name shards of any name, and in folders below.
  const fs::path index = folder / "model.safetensors.index.json";
  if (!fs::is_regular_file(index, absent)) return;
  const auto parsed = nlohmann::json::parse(read_file(index), nullptr, /*allow_exceptions=*/false);
  if (!parsed.contains("weight_map")) return;
  std::set<fs::path> shards;
  for (const auto& shard : parsed["weight_map"]) {
    if (shard.is_string()) shards.insert(fs::path(shard.get<std::string>()).lexically_normal());
  }
  for (const fs::path& shard : shards) {
    // The reader has its own message for a name that leads out.
    if (!shard.empty() && shard.is_relative() && *shard.begin() != "..")
      check_entry(folder / shard, root);
  }
}

std::map<std::string, std::string> read_model_files(const fs::path& folder) {
  std::map<std::string, std::string> contents;
  for (const char* name : kFiles) {
    if (fs::exists(folder / name)) contents[name] = read_file(folder / name);
  }
  std::error_code absent;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(folder / kNamedTemplates, absent)) {
    if (entry.path().extension() == ".jinja")
      contents[kNamedTemplates / entry.path().filename()] = read_file(entry);
  }
  return contents;
}

ModelFiles::ModelFiles(const fs::path& folder)
    : folder_(folder), contents_(read_model_files(folder)) {
  // A broken one must stop the run now, not when it ends.
  if (contents_.contains(kGenerationConfig)) read_json_object(folder / kGenerationConfig);
}

Json ModelFiles::config() const { return parse_json(contents_.at(kConfig), kConfig); }

DType declared_dtype_of(const fs::path& folder) {
  const Json config = text_config_of(read_json_object(folder / kConfig));
  const Settings settings(config, (folder / kConfig).string() + ": ");
  const std::string declared = settings.text("dtype", settings.text("torch_dtype", ""));
  for (const auto& [dtype, name] : kTorchNames) {
    if (declared == name) return dtype;
  }
  if (settings.find("quantization_config") != nullptr) return DType::bf16;
  try {
    const SafetensorsReader reader = SafetensorsReader::open_folder(folder);
    const auto largest = std::ranges::max_element(
        reader.tensors(), {}, [](const StoredTensor& tensor) { return numel(tensor.shape); });
    if (largest != reader.tensors().end() && is_compute_dtype(largest->dtype))
      return largest->dtype;
  } catch (const InputError&) {  // it has none yet, or loading them will say what is wrong
  }
  return DType::fp32;
}

bool has_tokenizer(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / "tokenizer.json", error) &&
         fs::exists(folder / "tokenizer_config.json", error);
}

void ModelFiles::pin_tokenizer_class() {
  const auto file = contents_.find("tokenizer_config.json");
  if (file == contents_.end() || config().value("model_type", Json()) != "mistral") return;
  Json tokenizer = parse_json(file->second, (folder_ / file->first).string());
  tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast";
  file->second = text_of(tokenizer);
}

Json ModelFiles::generation_config() const {
  if (const auto file = contents_.find(kGenerationConfig); file != contents_.end())
    return parse_json(file->second, kGenerationConfig);
  const Json config = text_config_of(this->config());
  Json generation = Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (config.contains(key)) generation[key] = config[key];
  }
  return generation;
}

void ModelFiles::take_text_files(const fs::path& folder) {
  std::map<std::string, std::string> others = ModelFiles(folder).contents_;
  const bool has_own = has_tokenizer(folder);
  std::erase_if(others, [&](const auto& file) {
    return file.first == kConfig || (!has_own && file.first != kGenerationConfig);
  });
  std::erase_if(contents_, [&](const auto& file) {
    return has_own && file.first != kConfig && file.first != kGenerationConfig &&
           !file.first.ends_with("preprocessor_config.json");
  });
  others.merge(contents_);
  contents_ = std::move(others);
}

void ModelFiles::extend_vocabulary(const NewTokens& tokens, std::int64_t vocab_size) {
  const auto change = [&](const char* name, const auto& edit) {
    const auto file = contents_.find(name);
    if (file != contents_.end()) file->second = edit(file->second, (folder_ / name).string());
  };
  change(kConfig, [&](const std::string& text, const std::string& origin) {
    Json config = parse_json(text, origin);
    text_section_of(config)["vocab_size"] = vocab_size;
    return text_of(config);
  });
  if (tokens.texts.empty()) return;
  // An ordered object would take quadratic time over a whole vocabulary.
  change("tokenizer.json", [&](const std::string& text, const std::string& /*origin*/) {
    auto tokenizer = nlohmann::json::parse(text);
    const Json entries = entries_of(tokens);
    for (const auto& [id, entry] : entries.items()) {
      nlohmann::json& added = tokenizer["added_tokens"].emplace_back(entry);
      added["id"] = std::stoll(id);
    }
    return tokenizer.dump() + '\n';
  });
  change("tokenizer_config.json", [&](const std::string& text, const std::string& origin) {
    Json config = parse_json(text, origin);
    if (!config.contains("added_tokens_decoder")) return text;
    config["added_tokens_decoder"].update(entries_of(tokens));
    return text_of(config);
  });
}

bool ModelFiles::add_stop_token(std::int32_t id) {
  Json generation = generation_config();
  Json& stops = generation["eos_token_id"];
  if (!stops.is_array()) stops = stops.is_null() ? Json::array() : Json::array({stops});
  if (std::find(stops.begin(), stops.end(), Json(id)) != stops.end()) return false;
  stops.push_back(id);
  generation.erase("_from_model_config");  // or transformers may rebuild it from the config
  contents_[kGenerationConfig] = text_of(generation);
  return true;
}

void ModelFiles::set_chat_template(const std::string& text) {
  std::erase_if(contents_,
                [](const auto& file) { return file.first.starts_with(kNamedTemplates); });
  contents_["chat_template.jinja"] = text;
  // Older programs read only this one.
  if (const auto file = contents_.find("tokenizer_config.json"); file != contents_.end()) {
    Json config = parse_json(file->second, (folder_ / file->first).string());
    if (config.contains("chat_template")) config["chat_template"] = text;
    file->second = text_of(config);
  }
}

void ModelFiles::write(const fs::path& folder, DType dtype, const Json& changes) const {
  Json config = this->config();
  config.erase("quantization_config");
  // The only spelling that transformers 4 reads.
  if (config.value("model_type", Json()) == "qwen3_moe" && config.contains("num_local_experts")) {
    config["num_experts"] = Json(config["num_local_experts"]);
    config.erase("num_local_experts");
  }
  text_section_of(config).merge_patch(changes);
  if (changes.contains("tie_word_embeddings"))
    config["tie_word_embeddings"] = changes["tie_word_embeddings"];
  // transformers 4 has no Qwen3.5.
  if (!config.value("model_type", "").starts_with("qwen3_5")) spell_rope_portably(config);
  for (const auto& [candidate, name] : kTorchNames) {
    if (candidate != dtype) continue;
    text_section_of(config)["dtype"] = name;
    config["dtype"] = name;
    config["torch_dtype"] = name;
  }
  write_text_files(folder);
  write_file(folder / kConfig, text_of(config));
}

void ModelFiles::write_text_files(const fs::path& folder) const {
  // Older ones may be stale, or links that must not be written through.
  for (const char* name : kFiles) fs::remove(folder / name);
  fs::remove_all(folder / kNamedTemplates);
  for (const auto& [name, contents] : contents_) {
    fs::create_directories((folder / name).parent_path());
    if (name != kConfig) write_file(folder / name, contents);
  }
}

}  // namespace rondo
