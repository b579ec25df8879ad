#pragma once

#include <filesystem>
#include <optional>

#include "rondo/core/log.h"
#include "rondo/models/decoder.h"
#include "rondo/models/model_files.h"
#include "rondo/models/stored_weights.h"

namespace rondo {

/// A CausalLm's inside. Building it reads only the config and allocates no weights, so a run can be
/// checked and planned before anything large is downloaded or loaded.
class LanguageModel {
 public:
  LanguageModel(const std::filesystem::path& folder, DType dtype);

  const DecoderConfig& config() const { return config_; }
  /// Where its config came from, and so where its tokenizer is.
  const std::filesystem::path& folder() const { return folder_; }
  DType dtype() const { return dtype_; }
  const Decoder& decoder() const { return decoder_; }
  std::int64_t parameter_count() const;

  /// Before loading, this spares fp16 weights their fp32 master.
  void freeze();
  /// Before loading: keeps the weights in files in `folder`. Throws if it is unfit for that.
  void map_weights(const std::filesystem::path& folder);
  /// Checks the headers of `folder`'s weights against the model.
  StoredWeights match_weights(const std::filesystem::path& folder, const Log& log) const;
  void load(const StoredWeights& weights);
  void initialize(std::uint64_t seed);

  ModelFiles& files() { return files_; }
  /// For each parameter: `dtype`, or else the one that it was loaded from.
  std::vector<DType> saved_dtypes(std::optional<DType> dtype) const;
  /// Without a dtype, each tensor has the one that it was loaded from.
  void save(const std::filesystem::path& folder, std::optional<DType> dtype) const;

 private:
  std::filesystem::path folder_;
  DecoderConfig config_;
  Decoder decoder_;
  DType dtype_;
  ModelFiles files_;
  std::vector<DType> source_dtypes_;
};

class CausalLm;
const std::shared_ptr<LanguageModel>& inside_of(const CausalLm& model);

}  // namespace rondo
