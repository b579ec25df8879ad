#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/log.h"
#include "rondo/core/module.h"
#include "rondo/models/batch.h"
#include "rondo/models/lora.h"

namespace rondo {

class LanguageModel;

struct LoadOptions {
  /// What the devices compute in. By default bf16 where there is a GPU, else fp32.
  std::optional<DType> dtype;
  /// Draws random weights from `seed`, and reads only the config.
  bool from_scratch = false;
  std::uint64_t seed = 0;
  Log log;
  /// Without it every parameter starts frozen, and in fp16 has no fp32 master.
  bool trainable = true;
  /// A folder on a disk. The weights are then kept in temporary files there, which the kernel pages
  /// in and out, so what is not trained may be larger than RAM.
  std::filesystem::path map_weights = {};
  /// A PEFT folder, or a new adapter, whose first values come from `seed`. With either, only the
  /// adapter is trainable, and the base's matrices are frozen for good.
  std::filesystem::path adapter = {};
  LoraOptions lora = {};
  /// Needs an adapter, or `trainable` off.
  Quantize quantize = Quantize::none;
  /// A file of new tokens, one on each line. Their rows start as the mean of the others.
  std::filesystem::path add_tokens = {};
};

/// A handle to a language model in host memory; docs/models.md lists the families. It takes the
/// batches that `pack` makes.
class CausalLm {
 public:
  /// The embedding, the blocks and the final norm, which returns a tensor [tokens, hidden size]. A
  /// block with experts is two layers.
  const Layers& layers() const;
  /// The head fused with the next-token cross-entropy.
  const std::shared_ptr<const Loss>& loss() const;
  /// The head as a layer to follow `layers`, for when whole logits are wanted.
  const std::shared_ptr<const Layer>& head() const;

  /// Under transformers' names, and an adapter's under PEFT's, less "base_model.model.".
  std::vector<NamedParameter> named_parameters() const;
  std::vector<Parameter> parameters() const;

  /// Writes a folder that transformers loads, after any update that is under way. Without a dtype,
  /// the weights have the one that they were loaded from. A model with an adapter writes only
  /// that, as a folder that PEFT loads, by default in fp32.
  void save(const std::filesystem::path& folder, std::optional<DType> dtype = {}) const;

 private:
  friend CausalLm load_causal_lm(const std::string& folder_or_id, const LoadOptions& options);
  friend const std::shared_ptr<LanguageModel>& inside_of(const CausalLm& model);
  explicit CausalLm(std::shared_ptr<LanguageModel> model) : model_(std::move(model)) {}

  std::shared_ptr<LanguageModel> model_;
};

/// Loads a Hugging Face folder, or a hub id such as "Qwen/Qwen3-0.6B".
CausalLm load_causal_lm(const std::string& folder_or_id, const LoadOptions& options = {});

}  // namespace rondo
