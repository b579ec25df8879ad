#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "rondo/models/text/jinja/value.h"

namespace rondo::jinja {

/// Python's `str`, which `{{ }}` writes. Undefined gives nothing.
std::string to_text(const Value& value);

struct JsonStyle {
  /// With one, each item has its own line.
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};

/// Python's `json.dumps`.
std::string to_json(const Value& value, const JsonStyle& style);

/// Python's `format % values`, for `%s`, `%r`, `%d` and `%%`.
std::string format_percent(std::string_view format, const Items& values);
/// Python's `format.format(...)`, for `{}`, `{0}` and `{name}`.
std::string format_braces(std::string_view format, const Arguments& arguments);

}  // namespace rondo::jinja
