#include "rondo/models/composite.h"

namespace rondo {
namespace {

constexpr std::string_view kModel = "model.";
constexpr std::string_view kPublishedModel = "model.language_model.";

bool is_composite(const Json& config) {
  const Json type = config.value("model_type", Json());
  return (type == "qwen3_5" || type == "qwen3_5_moe") &&
         config.value("text_config", Json()).is_object();
}

}  // namespace

Json text_config_of(Json config) {
  if (!is_composite(config)) return config;
  Json text = config["text_config"];
  text["model_type"] = config["model_type"].get<std::string>() + "_text";
  for (const char* key : {"tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"}) {
    if (!text.contains(key) && config.contains(key)) text[key] = config[key];
  }
  return text;
}

Json& text_section_of(Json& config) {
  return is_composite(config) ? config["text_config"] : config;
}

bool is_carried(std::string_view name) {
  return name.starts_with("model.visual.") || name.starts_with("mtp.");
}

std::string published_name(const std::string& name) {
  return name.starts_with(kModel) ? std::string(kPublishedModel) + name.substr(kModel.size())
                                  : name;
}

std::string text_name(std::string name) {
  if (name.starts_with(kPublishedModel)) name.replace(0, kPublishedModel.size(), kModel);
  return name;
}

std::vector<TensorSource> carried_tensors(const std::shared_ptr<const SafetensorsReader>& reader) {
  std::vector<TensorSource> sources;
  for (const StoredTensor& tensor : reader->tensors()) {
    if (!is_carried(tensor.name)) continue;
    sources.push_back({tensor.name, tensor.dtype, tensor.shape,
                       [reader, &tensor](std::int64_t first, std::int64_t count, void* out) {
                         reader->read(tensor, first, count, out);
                       }});
  }
  return sources;
}

std::vector<TensorSource> as_published(std::vector<TensorSource> text, const Json& config,
                                       const std::vector<TensorSource>& carried) {
  if (is_composite(config)) {
    for (TensorSource& source : text) source.name = published_name(source.name);
  }
  text.insert(text.end(), carried.begin(), carried.end());
  return text;
}

}  // namespace rondo
