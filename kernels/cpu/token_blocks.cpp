#include "rondo/kernels/cpu/token_blocks.h"

#include <algorithm>

#include "rondo/core/check.h"

namespace rondo {

std::vector<Tokens> Tokens::split(std::int64_t length) const {
  std::vector<Tokens> runs;
  for (std::int64_t first = begin; first < end; first += length)
    runs.push_back({first, std::min(first + length, end)});
  return runs;
}

std::vector<TokenBlock> token_blocks(const Attention& op, std::int64_t length) {
  RONDO_CHECK(op.offsets[0] == 0 && op.offsets[op.sequences] == op.tokens,
              "attention: offsets run from {} to {}, expected from 0 to the {} tokens",
              op.offsets[0], op.offsets[op.sequences], op.tokens);
  std::vector<TokenBlock> blocks;
  for (std::int64_t index = 0; index < op.sequences; ++index) {
    const Tokens sequence{op.offsets[index], op.offsets[index + 1]};
    RONDO_CHECK(sequence.size() >= 0 && sequence.size() <= op.max_length,
                "attention: offsets give sequence {} a length of {}, expected from 0 to {}", index,
                sequence.size(), op.max_length);
    for (const Tokens own : sequence.split(length)) blocks.push_back({sequence, own});
  }
  return blocks;
}

}  // namespace rondo
