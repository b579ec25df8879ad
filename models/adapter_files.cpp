#include "rondo/models/adapter_files.h"

#include <algorithm>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/numeric.h"
#include "rondo/models/composite.h"
#include "rondo/models/decoder_config.h"
#include "rondo/models/stored_weights.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeights = "adapter_model.safetensors";
constexpr const char* kPrefix = "base_model.model.";

fs::path weights_in(const fs::path& folder) {
  std::error_code error;
  RONDO_CHECK(!fs::exists(folder / "checkpoint.json", error),
              "{0} is a checkpoint. Make an adapter of it with `rondo export {0} --out DIR`.",
              folder.string());
  RONDO_CHECK(fs::exists(folder / kWeights, error) || !fs::exists(folder / "adapter_model.bin"),
              "{} has its weights only as a pickle, which Rondo does not read. Have PEFT save it "
              "with safe_serialization=True.",
              folder.string());
  return folder / kWeights;
}

const char* why_unused(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (has("lm_head.") || has("embed_tokens.")) {
    return "Rondo takes the embedding and the head only whole, as modules_to_save. Merge this "
           "adapter with PEFT.";
  }
  if (has(".experts.") && has("_proj.lora_")) {
    return "Rondo takes LoRA on experts only as target_parameters. Have PEFT load it under "
           "transformers 5, and save it again.";
  }
  if (has("mlp.gate.") || has("mlp.router."))
    return "Rondo has no LoRA on a router. Merge this adapter with PEFT.";
  return "Is it for another base model, or was a key renamed?";
}

}  // namespace

StoredAdapter::StoredAdapter(const fs::path& folder)
    : file_(weights_in(folder)), reader_(SafetensorsReader::open_file(file_)) {}

const StoredTensor* StoredAdapter::find(const std::string& name) const {
  const StoredTensor* tensor = reader_.find(kPrefix + name);
  return tensor != nullptr ? tensor : reader_.find(kPrefix + published_name(name));
}

bool StoredAdapter::suits_tied_head() const {
  const StoredTensor* embedding = find(kEmbeddingName);
  const StoredTensor* head = find(kHeadName);
  return embedding == nullptr || head == nullptr || are_equal(reader_, *embedding, *head);
}

const StoredTensor* StoredAdapter::source_of(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  return tensor == nullptr && name == kEmbeddingName ? find(kHeadName) : tensor;
}

void StoredAdapter::check(const std::vector<NamedParameter>& parameters) const {
  std::set<const StoredTensor*> used;
  const std::string* missing = nullptr;
  for (const auto& [name, parameter] : parameters) {
    const StoredTensor* tensor = source_of(name);
    if (tensor == nullptr) {
      if (missing == nullptr) missing = &name;
      continue;
    }
    RONDO_CHECK(tensor->shape == parameter.shape(),
                "{}: {} has the shape {}, and this model and {} make it {}. Is the adapter for "
                "another base model?",
                file_.string(), tensor->name, to_string(tensor->shape), kAdapterConfig,
                to_string(parameter.shape()));
    RONDO_CHECK(is_compute_dtype(tensor->dtype),
                "{}: {} is {}. Rondo reads fp32, bf16 and fp16 adapters.", file_.string(),
                tensor->name, to_string(tensor->dtype));
    used.insert(tensor);
    if (name == kEmbeddingName && suits_tied_head()) used.insert(find(kHeadName));
  }
  for (const StoredTensor& tensor : reader_.tensors()) {
    RONDO_CHECK(used.contains(&tensor), "{}: this model and {} have no use for {}. {}",
                file_.string(), kAdapterConfig, tensor.name, why_unused(tensor.name));
  }
  RONDO_CHECK(missing == nullptr,
              "{} lacks {}{}, which this model and {} call for. Is the adapter for another base "
              "model?",
              file_.string(), kPrefix, *missing, kAdapterConfig);
  RONDO_CHECK(!parameters.empty(), "{}: the adapter targets nothing in this model", file_.string());
}

void StoredAdapter::load(const std::vector<NamedParameter>& parameters) const {
  for (const auto& [name, parameter] : parameters)
    load_tensor(reader_, *source_of(name), parameter);
}

void check_holds_no_adapter(const fs::path& folder) {
  std::error_code error;
  RONDO_CHECK(!fs::exists(folder / kAdapterConfig, error),
              "{} holds an adapter, so a model will not be written there. Choose another folder.",
              folder.string());
}

void write_adapter_config(const fs::path& folder, const AdapterConfig& config) {
  Json json = config.json();
  // PEFT would refuse to load it. Dropout matters only to training.
  if (!json.value("target_parameters", Json()).empty()) json["lora_dropout"] = 0.0;
  replace_file(folder / kAdapterConfig,
               json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

void write_adapter(const fs::path& folder, const AdapterConfig& config,
                   std::vector<TensorSource> sources) {
  const auto find = [&](const char* name) {
    return std::ranges::find(sources, name, &TensorSource::name);
  };
  // PEFT has a copy of a tied matrix for each of its uses.
  if (config.has_whole(kHeadName) && find(kHeadName) == sources.end() &&
      find(kEmbeddingName) != sources.end()) {
    TensorSource head = *find(kEmbeddingName);
    head.name = kHeadName;
    sources.push_back(std::move(head));
  }
  for (TensorSource& source : sources) source.name.insert(0, kPrefix);
  std::error_code error;
  RONDO_CHECK(!fs::exists(folder / "config.json", error),
              "{} holds a model, so an adapter will not be written there. Choose another folder.",
              folder.string());
  fs::create_directories(folder);
  write_safetensors(folder / kWeights, sources);
  write_adapter_config(folder, config);
}

}  // namespace rondo
