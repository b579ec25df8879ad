#pragma once

#include <filesystem>
#include <optional>

#include "rondo/core/disk.h"
#include "rondo/core/log.h"
#include "rondo/models/adapter_files.h"
#include "rondo/models/decoder.h"
#include "rondo/models/model_files.h"
#include "rondo/models/recipe.h"
#include "rondo/models/stored_weights.h"

namespace rondo {

/// A CausalLm's inside. Building it reads only the configs and allocates no weights, so a run can
/// be checked and planned before anything large is downloaded or loaded.
class LanguageModel {
 public:
  LanguageModel(const std::filesystem::path& folder, DType dtype, const Recipe& recipe,
                const Log& log);

  const DecoderConfig& config() const { return config_; }
  /// Where its config came from.
  const std::filesystem::path& folder() const { return folder_; }
  /// Where its tokenizer is.
  const std::filesystem::path& text_folder() const { return text_folder_; }
  /// Empty unless its adapter came from one.
  const std::filesystem::path& adapter_folder() const { return adapter_folder_; }
  DType dtype() const { return dtype_; }
  const Decoder& decoder() const { return decoder_; }
  /// Null without one.
  const AdapterConfig* adapter() const { return config_.tuning.adapter.get(); }
  const StoredAdapter* stored_adapter() const {
    return stored_adapter_ ? &*stored_adapter_ : nullptr;
  }
  /// Of the base.
  std::int64_t parameter_count() const { return count_elements(decoder_.base_parameters()); }

  /// Before loading: keeps the weights in files in `folder`, but for an adapter's. Throws if it is
  /// unfit for that.
  void map_weights(const std::filesystem::path& folder);
  /// Checks the headers of `folder`'s weights against the model.
  StoredWeights match_weights(const std::filesystem::path& folder, const Log& log) const;
  /// Without `weights` the base is random, as a new adapter is.
  void load(const StoredWeights* weights, std::uint64_t seed, const Log& log);

  ModelFiles& files() { return files_; }
  /// For each tuned parameter: `dtype`, or else the one that it was loaded from. An adapter's is
  /// fp32.
  std::vector<DType> saved_dtypes(std::optional<DType> dtype) const;
  /// Writes the adapter if there is one, and else the model.
  void save(const std::filesystem::path& folder, std::optional<DType> dtype,
            const WeightReader& read = read_weights) const;
  /// All that a checkpoint has beside its tensors, which are in fp32.
  void write_checkpoint_files(const std::filesystem::path& folder) const;

 private:
  std::filesystem::path folder_, text_folder_, adapter_folder_;
  DecoderConfig config_;
  Decoder decoder_;
  DType dtype_;
  ModelFiles files_;
  /// Holds a tokenizer that has been changed.
  std::optional<TemporaryFolder> own_text_;
  std::optional<StoredAdapter> stored_adapter_;
  std::vector<DType> source_dtypes_;
  /// See composite.h.
  std::vector<TensorSource> carried_;
};

class CausalLm;
const std::shared_ptr<LanguageModel>& inside_of(const CausalLm& model);

}  // namespace rondo
