#pragma once

#include <string>

#include "rondo/core/module.h"
#include "rondo/models/decoder_config.h"

// A decoder's blocks hand on a map, and change its "hidden". mixers.h has its other entries.

namespace rondo {

/// The block's layers, for the module at `path`. With experts, which may be many gigabytes,
/// the mixer is a layer of its own, and the first.
std::vector<std::shared_ptr<Layer>> make_block(const DecoderConfig& config,
                                               const BlockConfig& block, const std::string& path);

/// A map's entry, or null.
const Value* find_entry(const Value& map, std::string_view key);

}  // namespace rondo
