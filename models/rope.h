#pragma once

#include <vector>

#include "rondo/models/settings.h"

namespace rondo {

struct Rope {
  std::vector<float> inverse_frequencies;
  float scale = 1;
};

/// Reads a config's default, linear, llama3 or yarn RoPE, in the spelling of transformers 4 or 5.
/// See Family for `rotated_share`.
Rope read_rope(const Settings& config, int head_size, std::int64_t max_positions,
               std::optional<double> rotated_share = {});

/// Respells a valid config's RoPE settings as transformers 4 does, which 5 reads too. Version 4
/// would pass over `rope_parameters` in silence.
void spell_rope_portably(Json& config);

}  // namespace rondo
