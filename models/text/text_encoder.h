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

  std::vector<std::int32_t> encode(std::string_view text) const;

 private:
  Tokenizer tokenizer_;
  std::vector<std::int32_t> before_;
  std::vector<std::int32_t> after_;
};

}  // namespace rondo
