#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>

#include "rondo/models/hub/hub.h"

namespace rondo::hub {

struct Options {
  std::filesystem::path cache;
  /// Without a slash at the end.
  std::string endpoint = "https://huggingface.co";
  std::string token;
  /// Empty for the system's certificates.
  std::string ca_bundle;
  bool offline = false;
  /// A transfer that receives nothing for this long has failed.
  std::chrono::seconds stall_timeout{30};
  /// Tries in a row that get no further. The pause between them doubles each time.
  int attempts = 4;
  std::chrono::milliseconds first_pause{1000};
};

/// Reads the variables that huggingface_hub reads. `get` is `getenv`, but for tests.
Options options_from_environment(const std::function<const char*(const char*)>& get);

std::filesystem::path resolve_model(const std::string& folder_or_id, HubFiles wanted,
                                    const Log& log, const Options& options);

}  // namespace rondo::hub
