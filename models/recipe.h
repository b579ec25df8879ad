#pragma once

#include <filesystem>
#include <string>

#include "rondo/core/log.h"
#include "rondo/models/decoder_config.h"
#include "rondo/models/lora.h"

namespace rondo {

/// What a user asks of a model. Messages name these by their flags.
struct Recipe {
  /// As it was given, for a new adapter's config.
  std::string model = {};
  std::filesystem::path adapter = {};
  LoraOptions lora = {};
  Quantize quantize = Quantize::none;
  /// Nothing will ever train.
  bool is_frozen = false;
  /// Even with no adapter, a frozen model's 16-bit matrices stay so under fp32 arithmetic.
  bool stays_narrow = false;
  std::filesystem::path add_tokens = {};
};

/// Whether any of them is set.
bool is_given(const LoraOptions& lora);
/// What can be checked without the model.
void check_recipe(const Recipe& recipe);

/// The config in `folder`, with its `tuning`. It reads no weights of the base.
DecoderConfig read_tuned_config(const std::filesystem::path& folder, const Recipe& recipe,
                                const Log& log);

/// Where the tokenizer and the chat template are: with the adapter, if it has its own.
std::filesystem::path text_folder_of(const std::filesystem::path& folder, const Recipe& recipe);

}  // namespace rondo
