#pragma once

#include "rondo/core/module.h"
#include "rondo/models/decoder_config.h"

namespace rondo {

/// Its parameters have transformers' names, and an adapter's have PEFT's, less their prefix. They
/// are laid out for devices that compute in `dtype`, and have no memory yet. Inputs and labels are
/// those of `pack`.
class Decoder final : public Module {
 public:
  Decoder(const DecoderConfig& config, DType dtype);

  /// The embedding, the blocks and the final norm, which returns a tensor [tokens, hidden_size].
  const Layers& layers() const { return layers_; }
  /// For each block, which of the layers has its mixer.
  const std::vector<std::size_t>& mixing_layers() const { return mixing_layers_; }
  /// The head fused with the cross-entropy.
  const std::shared_ptr<const Loss>& loss() const { return loss_; }
  /// The head alone, which returns whole logits.
  const std::shared_ptr<const Layer>& head() const { return head_; }
  /// The layers and the loss.
  Modules modules() const;

  /// Those that the model's own folder has.
  std::vector<NamedParameter> base_parameters() const;
  /// Those that a run trains and saves: the adapter's, or without one, all.
  const std::vector<NamedParameter>& tuned_parameters() const { return tuned_; }
  /// What all the weights take in host memory.
  std::size_t weight_bytes() const;

 private:
  Layers layers_;
  std::vector<std::size_t> mixing_layers_;
  std::shared_ptr<const Loss> loss_;
  std::shared_ptr<const Layer> head_;
  std::vector<NamedParameter> tuned_;
};

std::int64_t count_elements(const std::vector<NamedParameter>& parameters);

}  // namespace rondo
