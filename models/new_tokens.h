#pragma once

#include <filesystem>

#include "rondo/core/json.h"
#include "rondo/core/log.h"
#include "rondo/models/decoder_config.h"

// `--add-tokens`.

namespace rondo {

/// Reads a JSON list, or a token on each line. Those that `folder`'s tokenizer has are passed over.
NewTokens read_new_tokens(const std::filesystem::path& file, const std::filesystem::path& folder,
                          const Log& log);

/// Throws unless the tokenizer that has been given them, in `folder`, makes each its own id.
void check_ids(const NewTokens& tokens, const std::filesystem::path& folder);

/// As tokenizer files list them, by id. Those such as <|this|> are special.
Json entries_of(const NewTokens& tokens);

}  // namespace rondo
