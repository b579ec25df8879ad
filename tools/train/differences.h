#pragma once

#include <string>
#include <vector>

#include "rondo/core/json.h"

// Says how two runs differ.

namespace rondo {

using Differences = std::vector<std::string>;

/// A phrase for each value that differs, however deep in objects. `phrase` takes its keys, and what
/// it is on each side.
Differences differences(const Json& first, const Json& second,
                        std::string_view phrase = "{} was {}, and is {}");

/// The first few, in one line.
std::string listed(Differences differences);

/// Of a key of run.json's settings.
std::string flag_of(std::string_view key);

}  // namespace rondo
