#include "rondo/models/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <limits>
#include <new>
#include <string>

#include "rondo/core/check.h"
#include "rondo/models/text/unicode.h"

namespace rondo::tokens {
namespace {

// PCRE2's own \s also takes U+180E, which Unicode no longer counts as white space.
constexpr std::string_view kSpaces =
    R"(\t-\r\x20\x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";
// The escapes on which the two dialects agree.
constexpr std::string_view kCommonEscapes = "AdDfnpPrtxzZ";

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

std::string translate(std::string_view source) {
  const auto refuse = [source](std::string_view construct) {
    fail("'{}' in the regular expression '{}' is not supported", construct, source);
  };
  std::string result;
  bool in_class = false;
  for (std::size_t i = 0; i < source.size(); ++i) {
    const std::string_view pair = source.substr(i, 2);
    if (pair.size() == 2 && pair[0] == '\\') {
      if (pair[1] == 's') {
        result += in_class ? std::string(kSpaces) : fmt::format("[{}]", kSpaces);
      } else if (pair[1] == 'S') {
        result += in_class ? R"(\P{White_Space})" : fmt::format("[^{}]", kSpaces);
      } else {
        if (is_letter(pair[1]) && kCommonEscapes.find(pair[1]) == pair.npos) refuse(pair);
        result += pair;
      }
      ++i;
      continue;
    }
    // Nested and intersected classes; and {n,m}+, which is possessive in PCRE2 alone.
    if (in_class && (pair[0] == '[' || pair == "&&")) refuse(pair);
    if (!in_class && pair == "}+") {
      const std::string_view before = source.substr(0, source.rfind('{', i));
      if (!before.ends_with("\\p") && !before.ends_with("\\P") && !before.ends_with("\\x")) {
        refuse(pair);
      }
    }
    in_class = in_class ? pair[0] != ']' : pair[0] == '[';
    result += pair[0];
  }
  return result;
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// What a match writes to. Each call has its own.
class Matcher {
 public:
  Matcher() {
    if (!data_ || !context_) throw std::bad_alloc();
    // The default limit would refuse a long run of spaces, which backtracks once over its length.
    pcre2_set_match_limit(context_.get(), std::numeric_limits<std::uint32_t>::max());
  }

  std::optional<ByteRange> find(const pcre2_code* code, std::string_view text, std::size_t from) {
    const auto match = [&](std::uint32_t options) {
      return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                         options | PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    };
    int status = match(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match(PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
    RONDO_CHECK(status >= 0, "the tokenizer's regular expression failed: {}", describe(status));
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(data_.get());
    return ByteRange{ends[0], ends[1]};
  }

 private:
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Pattern::Pattern(std::string_view source) {
  const std::string translated = translate(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.c_str()), translated.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
              pcre2_code_free);
  RONDO_CHECK(code_, "the regular expression '{}' is not valid: {}", source, describe(error));
  // Where executable memory is forbidden this fails, and pcre2_match interprets instead.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Pattern Pattern::literal(std::string_view text) {
  std::string source;
  for (std::size_t at = 0; at < text.size();) {
    const Character character = character_at(text, at);
    source += fmt::format("\\x{{{:X}}}", static_cast<std::uint32_t>(character.code));
    at += character.size;
  }
  return Pattern(source);
}

void Pattern::for_each_match(std::string_view text,
                             const std::function<void(ByteRange)>& visit) const {
  Matcher matcher;
  for (std::size_t from = 0; from < text.size();) {
    const std::optional<ByteRange> match = matcher.find(code_.get(), text, from);
    if (!match) return;
    visit(*match);
    from = match->end;
    if (match->begin == from && from < text.size()) from += character_at(text, from).size;
  }
}

}  // namespace rondo::tokens
