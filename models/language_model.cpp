#include "rondo/models/language_model.h"

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/storage.h"
#include "rondo/models/families.h"

namespace rondo {

LanguageModel::LanguageModel(const std::filesystem::path& folder, DType dtype)
    : folder_(std::filesystem::absolute(folder)),
      config_(read_decoder_config(folder)),
      decoder_(config_),
      dtype_(dtype),
      files_(folder),
      source_dtypes_(decoder_.parameters().size(), files_.declared_dtype()) {
  lay_out(decoder_.modules(), dtype);
}

std::int64_t LanguageModel::parameter_count() const {
  std::int64_t count = 0;
  for (const Parameter& parameter : decoder_.parameters()) count += numel(parameter.shape());
  return count;
}

void LanguageModel::freeze() {
  for (const Parameter& parameter : decoder_.parameters()) parameter.set_trainable(false);
}

void LanguageModel::map_weights(const std::filesystem::path& folder) {
  check_folder_for_pages(folder, parameter_count() * size_of(dtype_));
  for (const Parameter& parameter : decoder_.parameters()) {
    state_of(parameter).block()->map_in(std::filesystem::absolute(folder));
  }
}

StoredWeights LanguageModel::match_weights(const std::filesystem::path& folder,
                                           const Log& log) const {
  std::map<std::string, std::string> aliases;
  if (config_.tied_head) aliases["model.embed_tokens.weight"] = "lm_head.weight";
  StoredWeights weights(folder, decoder_.named_parameters(), aliases);
  if (weights.has_stray_file() && log.warning) {
    log.warning(
        fmt::format("{}: the index does not name model.safetensors, so that file is not read. "
                    "transformers would read it instead; remove one of the two.",
                    folder.string()));
  }
  return weights;
}

void LanguageModel::load(const StoredWeights& weights) { source_dtypes_ = weights.load(); }

void LanguageModel::initialize(std::uint64_t seed) {
  rondo::initialize(decoder_.modules(), dtype_, seed);
}

std::vector<DType> LanguageModel::saved_dtypes(std::optional<DType> dtype) const {
  return dtype ? std::vector(source_dtypes_.size(), *dtype) : source_dtypes_;
}

void LanguageModel::save(const std::filesystem::path& folder, std::optional<DType> dtype) const {
  RONDO_CHECK(!dtype || is_compute_dtype(*dtype), "a model is saved in fp32, bf16 or fp16, not {}",
              to_string(*dtype));
  const std::vector<DType> dtypes = saved_dtypes(dtype);
  write_weights_folder(folder, decoder_.named_parameters(), dtypes);
  files_.write(folder, dtypes.front());
}

}  // namespace rondo
