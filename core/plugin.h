#pragma once

#include <filesystem>
#include <string>

namespace rondo {

/// The library or the program that this code is in.
std::filesystem::path own_file();

/// Where rondo/librondo_NAME.so is. Empty if this build has none.
std::filesystem::path find_plugin(const std::string& name);

/// A plug-in is never unloaded, since its libraries keep state of their own.
void* load_from_plugin(const std::filesystem::path& plugin, const char* symbol);

/// Makes a library's symbols the whole process's, looking in `folder` if the system does not know
/// it. Returns what went wrong, if anything did.
std::string load_library(const std::string& name, const std::string& folder);

}  // namespace rondo
