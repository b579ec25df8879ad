#include "rondo/models/model_files.h"

#include <algorithm>

#include "rondo/core/file.h"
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
                                  "tokenizer.model"};

constexpr std::pair<DType, const char*> kTorchNames[] = {
    {DType::fp32, "float32"}, {DType::bf16, "bfloat16"}, {DType::fp16, "float16"}};

std::string text_of(const Json& json) { return json.dump(2) + '\n'; }

}  // namespace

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

ModelFiles::ModelFiles(const fs::path& folder) : folder_(folder), contents_(read_model_files(folder)) {
  // A broken one must stop the run now, not when it ends.
  if (contents_.contains(kGenerationConfig)) read_json_object(folder / kGenerationConfig);
}

DType ModelFiles::declared_dtype() const {
  const Json config = parse_json(contents_.at(kConfig), kConfig);
  const Settings settings(config, (folder_ / kConfig).string() + ": ");
  const std::string declared = settings.text("dtype", settings.text("torch_dtype", ""));
  for (const auto& [dtype, name] : kTorchNames) {
    if (declared == name) return dtype;
  }
  return DType::fp32;
}

void ModelFiles::add_stop_token(std::int32_t id) {
  const Json config = parse_json(contents_.at(kConfig), kConfig);
  Json generation = Json::object();
  if (const auto file = contents_.find(kGenerationConfig); file != contents_.end()) {
    generation = parse_json(file->second, kGenerationConfig);
  } else {  // without the file, transformers takes these from the config
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (config.contains(key)) generation[key] = config[key];
    }
  }
  Json& stops = generation["eos_token_id"];
  if (!stops.is_array()) stops = stops.is_null() ? Json::array() : Json::array({stops});
  if (std::find(stops.begin(), stops.end(), Json(id)) != stops.end()) return;
  stops.push_back(id);
  generation.erase("_from_model_config");  // or transformers may rebuild it from the config
  contents_[kGenerationConfig] = text_of(generation);
}

void ModelFiles::set_chat_template(const std::string& text) {
  std::erase_if(contents_, [](const auto& file) { return file.first.starts_with(kNamedTemplates); });
  contents_["chat_template.jinja"] = text;
  // Older programs read only this one.
  if (const auto file = contents_.find("tokenizer_config.json"); file != contents_.end()) {
    Json config = parse_json(file->second, (folder_ / file->first).string());
    if (config.contains("chat_template")) config["chat_template"] = text;
    file->second = text_of(config);
  }
}

void ModelFiles::write(const fs::path& folder, DType dtype) const {
  Json config = parse_json(contents_.at(kConfig), kConfig);
  spell_rope_portably(config);
  for (const auto& [candidate, name] : kTorchNames) {
    if (candidate != dtype) continue;
    config["dtype"] = name;
    config["torch_dtype"] = name;
  }
  // Older ones may be stale, or links that must not be written through.
  for (const char* name : kFiles) fs::remove(folder / name);
  fs::remove_all(folder / kNamedTemplates);
  for (const auto& [name, contents] : contents_) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, name == kConfig ? text_of(config) : contents);
  }
}

}  // namespace rondo
