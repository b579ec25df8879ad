#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "rondo/core/dtype.h"
#include "rondo/core/json.h"
#include "rondo/models/decoder_config.h"

namespace rondo {

/// The configs and the tokenizer's and chat template's files that a folder has, by name.
std::map<std::string, std::string> read_model_files(const std::filesystem::path& folder);

/// The dtype that a folder's config claims. Without one: bf16 beside MXFP4, that of its largest
/// tensor if it has weights, and else fp32.
DType declared_dtype_of(const std::filesystem::path& folder);

/// Whether an adapter's folder has a whole tokenizer, to use in place of its base's.
bool has_tokenizer(const std::filesystem::path& folder);

/// All of a model folder but its weights: configs, tokenizer and chat template. They are held in
/// memory, so that saving after a long run does not depend on the folder still being there.
class ModelFiles {
 public:
  explicit ModelFiles(const std::filesystem::path& folder);

  Json config() const;
  /// generation_config.json, or without one, what transformers takes from the config.
  Json generation_config() const;
  /// An adapter's folder may have the tokenizer, template and stop tokens that it was trained with.
  void take_text_files(const std::filesystem::path& folder);
  /// transformers passes over a Mistral's tokenizer class, which it cannot know in a folder with no
  /// config.json. This names the class that it uses instead.
  void pin_tokenizer_class();
  /// Gives the tokenizer those tokens, and the config that size.
  void extend_vocabulary(const NewTokens& tokens, std::int64_t vocab_size);
  /// Makes generation stop at `id` too. Returns false if it did already.
  bool add_stop_token(std::int32_t id);
  /// In place of all that it had.
  void set_chat_template(const std::string& text);
  /// Writes the config for unquantised weights of `dtype`, with the JSON merge patch `changes`, and
  /// the other files as they were.
  void write(const std::filesystem::path& folder, DType dtype,
             const Json& changes = Json::object()) const;
  /// Only those others.
  void write_text_files(const std::filesystem::path& folder) const;

 private:
  std::filesystem::path folder_;
  std::map<std::string, std::string> contents_;
};

}  // namespace rondo
