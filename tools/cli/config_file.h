#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace rondo::cli {

/// One key of a --config file, or one item of a key that has a list or a map.
struct ConfigEntry {
  /// Without dashes before it, and with dashes for underscores.
  std::string flag;
  /// As the command line would have it. An item of a map is NAME=VALUE.
  std::string value;
  /// Such as "run.yaml, line 3".
  std::string origin;
  bool is_item = false;
};

/// Reads a YAML map from flags to values, or the settings in a run's run.json.
std::vector<ConfigEntry> read_config(const std::filesystem::path& file);

/// YAML's spellings of true and false. Anything else is an InputError.
bool read_truth(const ConfigEntry& entry);

/// The one of `known` that `name` is likeliest to be a slip for, or nothing.
std::string closest_name(const std::string& name, const std::vector<std::string>& known);

}  // namespace rondo::cli
