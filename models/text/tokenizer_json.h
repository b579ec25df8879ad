#pragma once

#include <string_view>

#include "rondo/core/json.h"
#include "rondo/models/text/bpe.h"

namespace rondo::tokens {

/// Parses a tokenizer.json. `model.vocab` and `model.merges`, which are nearly all of it, go
/// straight into `tables`, and are left empty in the result.
Json parse_tokenizer_json(std::string_view text, BpeTables& tables);

}  // namespace rondo::tokens
