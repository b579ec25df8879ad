#pragma once

#include <string>
#include <string_view>

namespace rondo {

/// Adds `text` as a JSON string. Bytes that are not UTF-8 stay as they are, so that they are
/// reported with their row.
inline void append_json_string(std::string& out, std::string_view text) {
  out += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ') {
      out += "\\u00";
      out += "0123456789abcdef"[letter >> 4];
      out += "0123456789abcdef"[letter & 15];
    } else {
      out += letter;
    }
  }
  out += '"';
}

inline std::string json_string(std::string_view text) {
  std::string quoted;
  append_json_string(quoted, text);
  return quoted;
}

}  // namespace rondo
