#pragma once

#include <fmt/core.h>

#include <cmath>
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

/// "1 row", "8,192 rows".
inline std::string count_of(std::int64_t count, std::string_view noun,
                            std::string_view plural = "s") {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : plural);
}

/// "0.47", "8.1", "2,010": a slow run is never said to do 0 a second.
inline std::string format_rate(double per_second) {
  return per_second < 10 ? fmt::format("{:.2g}", per_second)
                         : with_commas(std::llround(per_second));
}

/// "0.0123 s", "45.6 s", "3,360 s".
inline std::string format_seconds(double seconds) {
  return (seconds < 100 ? fmt::format("{:.3g}", seconds) : with_commas(std::llround(seconds))) +
         " s";
}

}  // namespace rondo
