#pragma once

#include <cstdint>
#include <span>

namespace rondo {

/// transformers' rules, in its order.
struct Sampling {
  /// Divides the positive logits, and multiplies the negative ones, of tokens that have come up.
  double repetition_penalty = 1;
  /// 0 takes the likeliest token.
  double temperature = 0;
  /// 0 for no limit. Tokens that tie with the last one stay.
  std::int64_t top_k = 0;
  /// The fewest tokens stay whose probabilities add up to this.
  double top_p = 1;
};

/// The next token after `history`, for 64 random `bits`. It changes the logits, and throws if they
/// are not numbers.
std::int32_t sample(std::span<float> logits, std::span<const std::int32_t> history,
                    const Sampling& sampling, std::uint64_t bits);

}  // namespace rondo
