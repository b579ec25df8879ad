#pragma once

#include <string>
#include <string_view>

namespace rondo::report {

/// As text in an element or in a quoted attribute.
inline std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_control = letter >= 0 && letter < ' ';
    if (is_control || std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      safe += "&#" + std::to_string(is_control ? ' ' : letter) + ';';
    } else {
      safe += letter;
    }
  }
  return safe;
}

}  // namespace rondo::report
