#pragma once

#include <filesystem>

#include "rondo/models/decoder_config.h"

namespace rondo {

/// Reads a folder's config.json. An unknown family, and a setting that would change the maths in a
/// way that is not implemented, are refused by name.
DecoderConfig read_decoder_config(const std::filesystem::path& folder);

struct TokenLimits {
  std::int64_t vocab_size;
  std::int64_t max_positions;
};

/// What tokenising needs from the config.json of any family. What it leaves unsaid has no limit.
TokenLimits read_token_limits(const std::filesystem::path& folder);

}  // namespace rondo
