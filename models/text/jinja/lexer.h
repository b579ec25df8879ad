#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rondo::jinja {

struct Token {
  enum class Kind {
    /// What lies between tags, with white space already trimmed.
    text,
    /// {{
    output_begin,
    /// {%
    statement_begin,
    /// }} or %}
    tag_end,
    name,
    /// Without its quotes and escapes.
    string,
    number,
    symbol,
    end,
  };

  Kind kind;
  std::string text;
  int line;
};

/// Splits a template as Jinja does under `trim_blocks` and `lstrip_blocks`. Comments are dropped,
/// and the last token is `end`. After an InputError, `line` is where it arose.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace rondo::jinja
