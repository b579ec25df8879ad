#include "rondo/models/model_files.h"

#include <algorithm>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/numeric.h"
#include "rondo/core/safetensors.h"
#include "rondo/models/composite.h"
#include "rondo/models/hub/folder.h"
#include "rondo/models/new_tokens.h"
#include "rondo/models/rope.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::pair<DType, const char*> kTorchNames[] = {
    {DType::fp32, "float32"}, {DType::bf16, "bfloat16"}, {DType::fp16, "float16"}};

std::string text_of(const Json& json) { return json.dump(2) + '\n'; }

}  // namespace

std::map<std::string, std::string> read_model_files(const fs::path& folder) {
  std::map<std::string, std::string> contents;
  for (const char* name : kModelFiles) {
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

Json ModelFiles::config() const { return parse_json(contents_.at(kModelConfig), kModelConfig); }

DType declared_dtype_of(const fs::path& folder) {
  const Json config = text_config_of(read_json_object(folder / kModelConfig));
  const Settings settings(config, (folder / kModelConfig).string() + ": ");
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
    return file.first == kModelConfig || (!has_own && file.first != kGenerationConfig);
  });
  std::erase_if(contents_, [&](const auto& file) {
    return has_own && file.first != kModelConfig && file.first != kGenerationConfig &&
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
  change(kModelConfig, [&](const std::string& text, const std::string& origin) {
    Json config = parse_json(text, origin);
    text_section_of(config)["vocab_size"] = vocab_size;
    return text_of(config);
  });
  if (tokens.texts.empty()) return;
  // An ordered object would take quadratic time over a whole vocabulary.
  change("tokenizer.json", [&](const std::string& text, const std::string& /*origin*/) {
    auto tokenizer = nlohmann::json::parse(text);
    // Readers number them without gaps, so those that only the config lists come first.
    const auto config = contents_.find("tokenizer_config.json");
    Json all = config == contents_.end() ? Json::object()
                                         : parse_json(config->second, config->first)
                                               .value("added_tokens_decoder", Json::object());
    all.update(entries_of(tokens));
    std::map<std::int64_t, Json> entries;
    for (const auto& [id, entry] : all.items()) entries[std::stoll(id)] = entry;
    for (const nlohmann::json& listed : tokenizer["added_tokens"])
      entries.erase(listed.value("id", -1));
    for (const auto& [id, entry] : entries) {
      nlohmann::json& added = tokenizer["added_tokens"].emplace_back(entry);
      added["id"] = id;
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
  write_file(folder / kModelConfig, text_of(config));
}

void ModelFiles::write_text_files(const fs::path& folder) const {
  // Older ones may be stale, or links that must not be written through.
  for (const char* name : kModelFiles) fs::remove(folder / name);
  fs::remove_all(folder / kNamedTemplates);
  for (const auto& [name, contents] : contents_) {
    fs::create_directories((folder / name).parent_path());
    if (name != kModelConfig) write_file(folder / name, contents);
  }
}

}  // namespace rondo
