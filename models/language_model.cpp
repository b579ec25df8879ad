#include "rondo/models/language_model.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/storage.h"
#include "rondo/models/adapter_config.h"
#include "rondo/models/composite.h"
#include "rondo/models/new_tokens.h"

namespace rondo {

LanguageModel::LanguageModel(const std::filesystem::path& folder, DType dtype, const Recipe& recipe,
                             const Log& log)
    : folder_(std::filesystem::absolute(folder)),
      text_folder_(text_folder_of(folder, recipe)),
      adapter_folder_(recipe.adapter.empty() ? recipe.adapter
                                             : std::filesystem::absolute(recipe.adapter)),
      config_(read_tuned_config(folder, recipe, log)),
      decoder_(config_, dtype),
      dtype_(dtype),
      files_(folder),
      source_dtypes_(decoder_.tuned_parameters().size(),
                     adapter() != nullptr ? DType::fp32 : declared_dtype_of(folder)) {
  if (!recipe.adapter.empty()) {
    stored_adapter_.emplace(recipe.adapter).check(decoder_.tuned_parameters());
    files_.take_text_files(recipe.adapter);
  }
  const Tuning& tuning = config_.tuning;
  if (tuning.stored_vocab_size || !tuning.new_tokens.texts.empty())
    files_.extend_vocabulary(tuning.new_tokens, config_.vocab_size);
  if (!tuning.new_tokens.texts.empty()) {
    files_.write(text_folder_ = own_text_.emplace().path(), dtype);
    check_ids(tuning.new_tokens, text_folder_);
  }
  if (adapter() != nullptr) {
    RONDO_CHECK(
        std::ranges::any_of(decoder_.tuned_parameters(), is_lora_name, &NamedParameter::name),
        "the adapter has no LoRA, as it trains all its targets whole. Name less in "
        "--train-modules, or train without LoRA.");
    files_.pin_tokenizer_class();
  }
  // Before loading, this spares fp16 weights their fp32 master.
  for (const NamedParameter& named : decoder_.tuned_parameters())
    named.parameter.set_trainable(!recipe.is_frozen);
}

void LanguageModel::map_weights(const std::filesystem::path& folder) {
  check_folder_for_pages(folder, decoder_.weight_bytes());
  for (const Parameter& parameter : decoder_.parameters())
    state_of(parameter).block()->map_in(std::filesystem::absolute(folder));
  if (adapter() == nullptr) return;
  for (const NamedParameter& named : decoder_.tuned_parameters())
    state_of(named.parameter).block()->map_in({});
}

StoredWeights LanguageModel::match_weights(const std::filesystem::path& folder,
                                           const Log& log) const {
  StoredWeights weights(folder, decoder_.base_parameters(), config_);
  if (weights.has_stray_file() && log.warning) {
    log.warning(
        fmt::format("{}: the index does not name model.safetensors, so that file is not read. "
                    "transformers would read it instead; remove one of the two.",
                    folder.string()));
  }
  return weights;
}

void LanguageModel::load(const StoredWeights* weights, std::uint64_t seed, const Log& log) {
  if (weights != nullptr) {
    std::vector<DType> dtypes = weights->load(log);
    if (adapter() == nullptr) source_dtypes_ = std::move(dtypes);
    if (adapter() == nullptr) carried_ = weights->carried();
  }
  if (stored_adapter_) stored_adapter_->load(decoder_.tuned_parameters());
  stored_adapter_.reset();
  initialize(decoder_.modules(), dtype_, seed);
}

std::vector<DType> LanguageModel::saved_dtypes(std::optional<DType> dtype) const {
  return dtype ? std::vector(source_dtypes_.size(), *dtype) : source_dtypes_;
}

void LanguageModel::save(const std::filesystem::path& folder, std::optional<DType> dtype,
                         const WeightReader& read) const {
  RONDO_CHECK(!dtype || is_compute_dtype(*dtype), "a model is saved in fp32, bf16 or fp16, not {}",
              to_string(*dtype));
  const std::vector<DType> dtypes = saved_dtypes(dtype);
  std::vector<TensorSource> sources = sources_of(decoder_.tuned_parameters(), dtypes, read);
  if (adapter() != nullptr) {
    write_adapter(folder, *adapter(), std::move(sources));
    files_.write_text_files(folder);
  } else {
    check_holds_no_adapter(folder);
    write_safetensors_folder(folder, as_published(sources, files_.config(), carried_), kShardBytes);
    files_.write(folder, dtypes.front());
  }
}

void LanguageModel::write_checkpoint_files(const std::filesystem::path& folder) const {
  files_.write(folder, DType::fp32);
  if (!carried_.empty()) write_safetensors(folder / kCarriedFile, carried_);
  if (adapter() != nullptr) write_adapter_config(folder, *adapter());
}

}  // namespace rondo
