#pragma once

#include <cctype>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>

#include "rondo/core/check.h"
#include "rondo/tools/train/names.h"

// Reads options that are given as text, on the command line or through the C API. CLI11's own
// conversions take "010" for eight, "-1" for a large unsigned number, and "" for nothing.

namespace rondo {

template <class Number>
Number read_number(const std::string& flag, std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  RONDO_CHECK(error != std::errc::result_out_of_range, "{} is '{}', which is out of range", flag,
              text);
  RONDO_CHECK(error == std::errc() && end == text.data() + text.size(), "{} is '{}': expected {}",
              flag, text,
              std::is_unsigned_v<Number>   ? "a whole number, 0 or more"
              : std::is_integral_v<Number> ? "a whole number"
                                           : "a number");
  return number;
}

inline std::size_t read_size(const std::string& flag, const std::string& text) {
  double amount = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  std::string unit = end;
  for (char& letter : unit)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  int power = unit.empty() || unit == "b" ? 0 : -1;
  for (int i = 0; i < 4; ++i) {
    const std::string letter(1, "kmgt"[i]);
    if (unit == letter || unit == letter + "b" || unit == letter + "ib") power = i + 1;
  }
  const double bytes = std::ldexp(amount, 10 * power);
  RONDO_CHECK(power >= 0 && bytes >= 1 && bytes < 0x1p46,
              "{} is '{}': expected a size such as 512M or 8G", flag, text);
  return static_cast<std::size_t>(bytes);
}

/// "bf16|fp16|fp32".
template <class Enum, std::size_t kCount>
std::string choices_of(const Name<Enum> (&names)[kCount]) {
  std::string choices;
  for (const auto& name : names)
    choices += fmt::format("{}{}", choices.empty() ? "" : "|", name.first);
  return choices;
}

template <class Enum, std::size_t kCount>
Enum read_choice(const std::string& flag, const Name<Enum> (&names)[kCount],
                 std::string_view text) {
  for (const auto& [name, value] : names) {
    if (name == text) return value;
  }
  fail("{} is '{}': expected {}", flag, text, choices_of(names));
}

}  // namespace rondo
