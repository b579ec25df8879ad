#pragma once

#include <string>

#include "rondo/core/module.h"
#include "rondo/models/decoder_config.h"

namespace rondo {

/// A block's second half: its norm, its router and its experts.
std::shared_ptr<Layer> make_experts_layer(const DecoderConfig& config, const std::string& path);

}  // namespace rondo
