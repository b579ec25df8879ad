#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace rondo::tokens {

struct Character {
  char32_t code;
  std::size_t size;
};

inline bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

/// These two need valid UTF-8, and `at` on a character boundary.
Character character_at(std::string_view text, std::size_t at);
Character character_before(std::string_view text, std::size_t at);

void append_utf8(char32_t code, std::string& text);

/// Throws InputError unless `text` is UTF-8.
void check_utf8(std::string_view text);
/// Replaces each maximal ill-formed sequence by U+FFFD, as Rust and Python do.
std::string repair_utf8(std::string_view bytes);
/// How many bytes at the end may be the start of a character that later ones complete.
std::size_t unfinished_bytes(std::string_view bytes);

bool is_mark(char32_t code);
/// `\s` and `\w` of Unicode regular expressions (UTS #18).
bool is_white_space(char32_t code);
bool is_word_character(char32_t code);

}  // namespace rondo::tokens
