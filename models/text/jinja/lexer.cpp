#include "rondo/models/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

using TokenKind = Token::Kind;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

/// If `text` starts with the tag {% NAME %}, the position of its closing delimiter.
std::size_t match_tag(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return kNowhere;
  std::string_view rest = text.substr(2);
  if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
  rest = strip(rest, Side::left);
  if (!rest.starts_with(name)) return kNowhere;
  rest = strip(rest.substr(name.size()), Side::left);
  const bool closed = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
  return closed ? text.size() - rest.size() : kNowhere;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() {
    while (true) {
      std::size_t tag = rest_.find('{');
      while (tag != kNowhere && rest_.substr(tag + 1, 1).find_first_of("{%#") == kNowhere) {
        tag = rest_.find('{', tag + 1);
      }
      read_text(std::min(tag, rest_.size()));
      if (rest_.empty()) break;
      if (rest_[1] == '#') {
        read_comment();
      } else if (const std::size_t close = match_tag(rest_, "raw"); close != kNowhere) {
        read_raw(close);
      } else {
        read_tag();
      }
    }
    add(TokenKind::end, "");
    return std::move(tokens_);
  }

 private:
  char at(std::size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_space() { take(rest_.size() - strip(rest_, Side::left).size()); }
  void add(TokenKind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  /// Reads up to a tag, or to the end, and drops the white space that the tag asks to.
  void read_text(std::size_t length) {
    const bool starts_line = rest_.data() == source_.data() || *(rest_.data() - 1) == '\n';
    std::string_view text = take(length);
    if (at(2) == '-') {
      text = strip(text, Side::right);
    } else if (!rest_.empty() && at(1) != '{' && at(2) != '+') {
      const std::size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) add(TokenKind::text, text);
  }

  /// Reads `delimiter` if it is next, with its sign and the white space that it removes.
  bool read_close(std::string_view delimiter, bool trims_newline) {
    const bool has_sign = at(0) == '-' || (at(0) == '+' && delimiter != "}}");
    if (!rest_.substr(has_sign ? 1 : 0).starts_with(delimiter)) return false;
    const char first = take(has_sign ? 3 : 2)[0];
    if (first == '-') skip_space();
    if (!has_sign && trims_newline && at(0) == '\n') take(1);
    return true;
  }

  void read_open() { take(at(2) == '-' || at(2) == '+' ? 3 : 2); }

  void read_comment() {
    read_open();
    const std::size_t close = rest_.find("#}");
    RONDO_CHECK(close != kNowhere, "a comment has no end");
    take(close > 0 && (at(close - 1) == '-' || at(close - 1) == '+') ? close - 1 : close);
    read_close("#}", true);
  }

  void read_raw(std::size_t close) {
    take(close);
    read_close("%}", false);
    std::size_t tag = rest_.find("{%");
    while (tag != kNowhere && match_tag(rest_.substr(tag), "endraw") == kNowhere) {
      tag = rest_.find("{%", tag + 1);
    }
    RONDO_CHECK(tag != kNowhere, "'raw' has no 'endraw'");
    read_text(tag);
    take(match_tag(rest_, "endraw"));
    read_close("%}", true);
  }

  void read_tag() {
    const bool output = at(1) == '{';
    add(output ? TokenKind::output_begin : TokenKind::statement_begin, rest_.substr(0, 2));
    read_open();
    const std::string_view delimiter = output ? "}}" : "%}";
    // Within braces, "}}" closes two dicts and not the tag.
    int open_braces = 0;
    for (skip_space(); open_braces > 0 || !read_close(delimiter, !output); skip_space()) {
      RONDO_CHECK(!rest_.empty(), "a tag has no closing '{}'", delimiter);
      open_braces += at(0) == '{' ? 1 : at(0) == '}' ? -1 : 0;
      read_token();
    }
    add(TokenKind::tag_end, delimiter);
  }

  void read_token() {
    if (at(0) == '"' || at(0) == '\'') return read_string();
    if (is_digit(at(0))) return read_number();
    if (is_letter(at(0))) {
      std::size_t length = 1;
      while (is_letter(at(length)) || is_digit(at(length))) ++length;
      return add(TokenKind::name, take(length));
    }
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(symbol)) return add(TokenKind::symbol, take(2));
    }
    RONDO_CHECK(std::string_view("+-*/%~[](){}<>=.:|,").find(at(0)) != kNowhere,
                "unexpected character '{}'", take_front(rest_));
    add(TokenKind::symbol, take(1));
  }

  void read_number() {
    const auto after_digits = [&](std::size_t i) {
      while (is_digit(at(i)) || (at(i) == '_' && is_digit(at(i + 1)))) ++i;
      return i;
    };
    std::size_t length = after_digits(0);
    if (*(rest_.data() - 1) != '.') {  // "rows.0.1" has two indices
      if (at(length) == '.' && is_digit(at(length + 1))) length = after_digits(length + 1);
      const std::size_t exponent =
          length + (at(length + 1) == '-' || at(length + 1) == '+' ? 2 : 1);
      if ((at(length) == 'e' || at(length) == 'E') && is_digit(at(exponent))) {
        length = after_digits(exponent);
      }
    }
    add(TokenKind::number, replace_text(take(length), "_", "", -1));
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (at(0) != quote) {
      RONDO_CHECK(!rest_.empty(), "a string has no closing quote");
      const char c = take(1)[0];
      c == '\\' ? read_escape(text) : text.push_back(c);
    }
    take(1);
    add(TokenKind::string, text);
  }

  void read_escape(std::string& text) {
    const char c = at(0);
    RONDO_CHECK(c != 'N', "the escape '\\N' is not supported");
    if (const std::size_t i = std::string_view("nrtabfv\\'\"").find(c); i != kNowhere) {
      text += "\n\r\t\a\b\f\v\\'\""[i];
      take(1);
    } else if (c == '\n') {
      take(1);
    } else if (c == 'x' || c == 'u' || c == 'U') {
      take(1);
      const std::size_t length = c == 'x' ? 2 : c == 'u' ? 4 : 8;
      RONDO_CHECK(read_code_point(text, length, 16) == length, "'\\{}' needs {} digits", c, length);
    } else if (c >= '0' && c <= '7') {
      read_code_point(text, 3, 8);
    } else {
      text += '\\';
    }
  }

  /// Returns the number of digits read.
  std::size_t read_code_point(std::string& text, std::size_t max_digits, int base) {
    const std::string_view digits = rest_.substr(0, max_digits);
    std::uint32_t code = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, base).ptr;
    append_code_point(text, static_cast<std::int32_t>(code));
    return take(end - digits.begin()).size();
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  line = 1;
  RONDO_CHECK(is_utf8(source), "the template is not UTF-8");
  std::string text = replace_text(replace_text(source, "\r\n", "\n", -1), "\r", "\n", -1);
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text, line).run();
}

}  // namespace rondo::jinja
