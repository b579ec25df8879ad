#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "rondo/core/module.h"

namespace rondo {

/// Host tensors by name.
using StateDict = std::map<std::string, Tensor>;

/// Copies of a module's buffers and fp32 master weights, under PyTorch's dotted names, after any
/// update that is under way.
StateDict state_dict(const Module& module);

struct LoadStateOptions {
  /// Whether a missing or an unexpected tensor is an error. A misshapen one always is.
  bool strict = true;
};

struct IncompatibleKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// Replaces the weights and buffers of a module that has been initialised. An error lists the
/// tensors at fault, and changes nothing. What is shared needs only one of its names.
IncompatibleKeys load_state_dict(const Module& module, const StateDict& state,
                                 const LoadStateOptions& options = {});
/// The same from `load_safetensors(path)`.
IncompatibleKeys load_state_dict(const Module& module, const std::filesystem::path& path,
                                 const LoadStateOptions& options = {});

/// Reads a file, or a folder's model.safetensors or shards.
StateDict load_safetensors(const std::filesystem::path& path);
/// Writes a file, or replaces the weights in a folder that exists. An older file stays as it is
/// until the new one is complete.
void save_safetensors(const StateDict& state, const std::filesystem::path& path);

}  // namespace rondo
