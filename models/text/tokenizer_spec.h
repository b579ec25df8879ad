#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "rondo/models/text/added_tokens.h"
#include "rondo/models/text/bpe.h"
#include "rondo/models/text/normalizer.h"
#include "rondo/models/text/pre_tokenizer.h"

namespace rondo::tokens {

/// What a tokenizer's files say, checked.
struct TokenizerSpec {
  Bpe bpe;
  NormalForm normal_form;
  PreTokenizer pre_tokenizer;
  std::vector<AddedToken> added_tokens;
  /// What the post-processor puts before and after a sequence.
  std::vector<std::int32_t> prefix;
  std::vector<std::int32_t> suffix;
  /// Whether decoding drops a space at the start.
  bool strips_first_space = false;
};

TokenizerSpec read_tokenizer_spec(const std::filesystem::path& path);

}  // namespace rondo::tokens
