#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace rondo {

/// Sends a formatted message to one of a Log's members, if it is set.
template <class... Args>
void say(const std::function<void(std::string_view)>& sink, fmt::format_string<Args...> format,
         Args&&... args) {
  if (sink) sink(fmt::format(format, std::forward<Args>(args)...));
}

/// "1,234,567", for a count that is not negative.
inline std::string with_commas(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

}  // namespace rondo
