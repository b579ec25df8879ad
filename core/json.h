#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string_view>

namespace rondo {

/// Keeps the order of keys. Look-up is linear, so use nlohmann::json for a large object.
using Json = nlohmann::ordered_json;

/// Parses `text`, after a byte-order mark if it has one. An InputError begins with `origin`.
Json parse_json(std::string_view text, std::string_view origin);

/// Null or the empty string, which tables have where a row lacks a column.
inline bool is_blank(const Json& value) {
  return value.is_null() || (value.is_string() && value.get_ref<const std::string&>().empty());
}

/// Reads a file that must hold one JSON object.
Json read_json_object(const std::filesystem::path& path);

}  // namespace rondo
