#pragma once

#include <filesystem>
#include <string>

namespace rondo::hub {

/// The hub's tag for a large file is its SHA-256, and for a small one its Git object id. A tag of
/// another form, such as a mirror may give, matches any file.
bool matches_etag(const std::filesystem::path& file, const std::string& etag);

}  // namespace rondo::hub
