#pragma once

#include <cstddef>
#include <filesystem>

namespace rondo {

/// Bytes that this process can still take without swapping or passing a cgroup's limit. `root` is
/// the folder that holds proc/ and sys/.
std::size_t available_host_memory(const std::filesystem::path& root = "/");

/// Whether the machine shows this process an NVIDIA card, usable or not.
bool has_nvidia_card(const std::filesystem::path& root = "/");

}  // namespace rondo
