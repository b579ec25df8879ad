#pragma once

#include <cstdint>
#include <vector>

#include "rondo/kernels/attention.h"

namespace rondo {

/// The tokens [begin, end) of a micro-batch.
struct Tokens {
  std::int64_t begin = 0, end = 0;

  std::int64_t size() const { return end - begin; }
  /// Into runs of `length`, and what is left.
  std::vector<Tokens> split(std::int64_t length) const;
};

/// The part of a sequence that one task of attention owns.
struct TokenBlock {
  Tokens sequence, own;
};

/// Splits each sequence into blocks of `length`. Throws if the offsets are not as `attention` asks.
std::vector<TokenBlock> token_blocks(const Attention& op, std::int64_t length);

}  // namespace rondo
