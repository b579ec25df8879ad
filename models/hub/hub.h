#pragma once

#include <filesystem>
#include <string>

#include "rondo/core/log.h"

namespace rondo {

enum class HubFiles {
  /// The config, the generation config, and the tokenizer's and chat template's files.
  text,
  /// Also the weights: the shards that the safetensors index names, or `model.safetensors`.
  all,
};

/// The folder that holds a model. An existing folder is returned as it is. A hub id, such as
/// "Qwen/Qwen3-0.6B" or "Qwen/Qwen3-0.6B@REVISION", is downloaded into the Hugging Face cache,
/// unless it is there already. docs/hub.md lists the environment variables that apply.
std::filesystem::path resolve_model(const std::string& folder_or_id, HubFiles wanted,
                                    const Log& log);

}  // namespace rondo
