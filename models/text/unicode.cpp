#include "rondo/models/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>

#include "rondo/core/check.h"

namespace rondo::tokens {
namespace {

struct Sequence {
  std::size_t size;
  bool valid;
};

/// The character at `at`, or the longest start of one (table 3-7 of the Unicode standard).
Sequence scan(std::string_view bytes, std::size_t at) {
  const auto lead = static_cast<unsigned char>(bytes[at]);
  if (lead < 0x80) return {1, true};
  if (lead < 0xC2 || lead > 0xF4) return {1, false};
  const std::size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (std::size_t i = 1; i < size; ++i) {
    const int byte = at + i < bytes.size() ? static_cast<unsigned char>(bytes[at + i]) : 0;
    if (byte < low || byte > high) return {i, false};
    low = 0x80;
    high = 0xBF;
  }
  return {size, true};
}

bool is_between(char32_t code, char32_t first, char32_t last) {
  return code >= first && code <= last;
}

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const auto category = utf8proc_category(code);
  return category >= first && category <= last;
}

}  // namespace

Character character_at(std::string_view text, std::size_t at) {
  const auto lead = static_cast<unsigned char>(text[at]);
  if (lead < 0x80) return {lead, 1};
  const std::size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & (0x7F >> size);
  for (std::size_t i = 1; i < size; ++i) code = code << 6 | (text[at + i] & 0x3F);
  return {code, size};
}

Character character_before(std::string_view text, std::size_t at) {
  --at;
  while (is_continuation(text[at])) --at;
  return character_at(text, at);
}

void append_utf8(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
}

void check_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const Sequence sequence = scan(text, at);
    RONDO_CHECK(sequence.valid, "the text is not UTF-8 at byte {} (0x{:02X}); convert it to UTF-8",
                at, static_cast<unsigned char>(text[at]));
    at += sequence.size;
  }
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  for (std::size_t at = 0; at < bytes.size();) {
    const Sequence sequence = scan(bytes, at);
    text += sequence.valid ? bytes.substr(at, sequence.size) : "\uFFFD";
    at += sequence.size;
  }
  return text;
}

std::size_t unfinished_bytes(std::string_view bytes) {
  for (std::size_t count = 1; count <= std::min<std::size_t>(bytes.size(), 3); ++count) {
    const char byte = bytes[bytes.size() - count];
    if (is_continuation(byte)) continue;
    return std::countl_one(static_cast<unsigned char>(byte)) > static_cast<int>(count) ? count : 0;
  }
  return 0;
}

bool is_mark(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME);
}

bool is_white_space(char32_t code) {
  return is_between(code, '\t', '\r') || code == 0x85 ||
         in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(char32_t code) {
  const bool joiner = is_between(code, 0x200C, 0x200D);
  const bool enclosed_letter =
      is_between(code, 0x24B6, 0x24E9) || is_between(code, 0x1F130, 0x1F149) ||
      is_between(code, 0x1F150, 0x1F169) || is_between(code, 0x1F170, 0x1F189);
  // Letters, marks, decimal digits and letter numbers are adjacent categories.
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(code) == UTF8PROC_CATEGORY_PC || joiner || enclosed_letter;
}

}  // namespace rondo::tokens
