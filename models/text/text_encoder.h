#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "rondo/models/text/tokenizer.h"
#include "rondo/models/text/tokenizer_config.h"

namespace rondo {

/// Turns plain text into a document to train on: the tokenizer's special tokens around it, and then
/// EOS, so that the model learns to stop. Those that the text already has are not added again.
class TextEncoder {
 public:
  /// Throws InputError if the model folder names no EOS token.
  TextEncoder(const TokenizerConfig& config, Tokenizer tokenizer);

  struct Encoded {
    std::vector<std::int32_t> ids;
    /// How many lie wholly in the prompt, BOS among them. 0 if the prompt is empty.
    std::size_t prompt_tokens = 0;
  };
  /// The two are tokenised as one text, so a token may span both.
  Encoded encode(std::string_view prompt, std::string_view text) const;
  /// For a text that is to be continued, so with nothing after it.
  std::vector<std::int32_t> encode_start(std::string_view text) const;

 private:
  bool has_start(const std::vector<std::int32_t>& ids) const;

  Tokenizer tokenizer_;
  std::vector<std::int32_t> before_;
  std::vector<std::int32_t> after_;
};

}  // namespace rondo
