#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "rondo/models/text/tokenizer.h"

struct pcre2_real_code_8;

namespace rondo::tokens {

/// A regular expression in the dialect of tokenizer.json (Oniguruma's). Threads may share one.
class Pattern {
 public:
  /// Throws InputError for a construct that would mean something else here.
  explicit Pattern(std::string_view source);
  static Pattern literal(std::string_view text);

  /// Visits the matches in order, empty ones too. `text` must be valid UTF-8.
  void for_each_match(std::string_view text, const std::function<void(ByteRange)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace rondo::tokens
