#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// Python's string operations, which count in characters, on UTF-8.
namespace rondo::jinja {

constexpr std::size_t kNowhere = std::string_view::npos;

bool is_utf8(std::string_view text);

/// Removes and returns one character of a text that is not empty.
std::string_view take_front(std::string_view& text);
std::string_view take_back(std::string_view& text);

std::int32_t code_point(std::string_view character);
void append_code_point(std::string& text, std::int32_t code);
std::size_t count_characters(std::string_view text);

bool is_space(std::string_view character);
bool is_line_break(std::string_view character);
bool is_printable(std::string_view character);

enum class Side { left, right, both };
/// Removes `characters`, or white space if that is null.
std::string_view strip(std::string_view text, Side side = Side::both,
                       const std::string* characters = nullptr);

/// Like string_view::find, but never quadratic.
std::size_t find_text(std::string_view text, std::string_view part, std::size_t from = 0);
/// A negative `limit` replaces every occurrence.
std::string replace_text(std::string_view text, std::string_view from, std::string_view to,
                         std::int64_t limit);

enum class Case {
  lower,
  upper,
  /// Upper case at the start.
  capitalized,
  /// Upper case after whatever has no case: Python's `title`.
  title,
  /// Upper case after white space, a hyphen or an opening bracket: Jinja's `title`.
  words,
};
std::string change_case(std::string_view text, Case target);

}  // namespace rondo::jinja
