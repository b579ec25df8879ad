#pragma once

#include <optional>
#include <set>
#include <span>

#include "rondo/models/decoding.h"
#include "rondo/models/sampling.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/tools/data/prompts.h"
#include "rondo/tools/train/generator.h"
#include "rondo/tools/train/stop.h"

namespace rondo {

/// What every batch of a generation shares.
struct GenerationRules {
  const GenerateOptions& options;
  Sampling sampling;
  std::set<std::int32_t> stop_ids;
  std::optional<Tokenizer> tokenizer;
};

/// For `prompts` in batches of that size.
DecodingBounds bounds_of(std::span<const Prompt> prompts, std::int64_t batch_size,
                         std::int64_t max_new_tokens);

/// Generates for one batch, in which a sequence that has ended takes no more work.
std::vector<Generation> generate_batch(Decoding& decoding, std::span<const Prompt> prompts,
                                       const GenerationRules& rules, Stop& stop);

}  // namespace rondo
