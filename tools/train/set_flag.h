#pragma once

#include <string>

#include "rondo/tools/train/trainer.h"

namespace rondo {

/// Sets what `rondo train --NAME VALUE` would. A switch takes "true" or "false". Throws InputError,
/// and then changes nothing. --model and --json are not among the names.
void set_flag(TrainOptions& options, const std::string& name, const std::string& value);

}  // namespace rondo
