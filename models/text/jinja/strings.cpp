#include "rondo/models/text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/value.h"
#include "rondo/models/text/unicode.h"

namespace rondo::jinja {
namespace {

using tokens::is_continuation;

constexpr std::int32_t kSharpS = 0xDF;

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

bool starts_word(Case target, std::string_view previous) {
  if (previous.empty()) return true;
  if (target == Case::words) {
    return is_space(previous) || previous.find_first_of("-({[<") != std::string_view::npos;
  }
  const std::int32_t code = code_point(previous);
  return target == Case::title && utf8proc_tolower(code) == utf8proc_toupper(code);
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    std::int32_t code = 0;
    const auto length = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
    if (length <= 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string_view take_front(std::string_view& text) {
  std::size_t length = 1;
  while (length < text.size() && is_continuation(text[length])) ++length;
  const std::string_view character = text.substr(0, length);
  text.remove_prefix(length);
  return character;
}

std::string_view take_back(std::string_view& text) {
  std::size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  const std::string_view character = text.substr(start);
  text = text.substr(0, start);
  return character;
}

std::int32_t code_point(std::string_view character) {
  std::int32_t code = 0;
  return utf8proc_iterate(bytes_of(character), std::ssize(character), &code) > 0 ? code : 0xFFFD;
}

void append_code_point(std::string& text, std::int32_t code) {
  RONDO_CHECK(utf8proc_codepoint_valid(code), "U+{:04X} is not a character", code);
  tokens::append_utf8(code, text);
}

std::size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

bool is_line_break(std::string_view character) {
  const std::int32_t code = code_point(character);
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

bool is_space(std::string_view character) {
  const std::int32_t code = code_point(character);
  return code == '\t' || code == 0x1F || is_line_break(character) ||
         utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

bool is_printable(std::string_view character) {
  // The separators and the control categories come last.
  const utf8proc_category_t category = utf8proc_category(code_point(character));
  return character == " " || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string_view strip(std::string_view text, Side side, const std::string* characters) {
  const auto strip_with = [&](std::string_view (*take)(std::string_view&)) {
    for (std::string_view rest = text; !rest.empty(); text = rest) {
      const std::string_view character = take(rest);
      if (characters != nullptr ? characters->find(character) == std::string::npos
                                : !is_space(character)) {
        break;
      }
    }
  };
  if (side != Side::right) strip_with(take_front);
  if (side != Side::left) strip_with(take_back);
  return text;
}

std::size_t find_text(std::string_view text, std::string_view part, std::size_t from) {
  if (from + part.size() > text.size()) return std::string_view::npos;
  if (part.empty()) return from;
  const void* found = ::memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

std::string replace_text(std::string_view text, std::string_view from, std::string_view to,
                         std::int64_t limit) {
  std::string result;
  for (std::int64_t count = 0; count != limit; ++count) {
    const std::size_t at = find_text(text, from);
    if (at == std::string_view::npos) break;
    check_size(result.size() + at + to.size());
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
    if (from.empty()) {  // it matches between every two characters
      if (text.empty()) break;
      result += take_front(text);
    }
  }
  return result.append(text);
}

std::string change_case(std::string_view text, Case target) {
  std::string result;
  for (std::string_view previous; !text.empty();) {
    const bool upper =
        target == Case::upper || (target != Case::lower && starts_word(target, previous));
    previous = take_front(text);
    const std::int32_t code = code_point(previous);
    if (upper && code == kSharpS) {
      result += target == Case::upper || target == Case::words ? "SS" : "Ss";
    } else {
      append_code_point(result, upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
    }
  }
  return result;
}

}  // namespace rondo::jinja
