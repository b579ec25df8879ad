#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "rondo/models/text/pattern.h"

namespace rondo::tokens {

/// A piece of text that no token crosses.
struct Word {
  std::string_view bytes;
  /// Where it starts in the text.
  std::size_t begin = 0;
  /// The first byte is a space that the text does not have.
  bool prefixed = false;

  /// The place in the text of a range of `bytes`. An added space belongs to the next character.
  ByteRange locate(ByteRange range) const;
};

/// Cuts a text into words: each of `splits` cuts the pieces that the one before it left, and then
/// the two options of the ByteLevel step apply.
struct PreTokenizer {
  struct Split {
    Pattern pattern;
    bool keep_matches = true;
    bool keep_rest = true;
  };

  std::vector<Split> splits;
  bool add_prefix_space = false;
  std::optional<Split> last_split;

  /// Where the Metaspace step adds one: before no text, at the very start, or also after each added
  /// token. Empty without that step, which comes before the others.
  enum class Prepend { never, first, always };
  std::optional<Prepend> metaspace = {};

  static Split gpt2_words();
  static Split metaspace_words();
  static Split digits(bool one_by_one);

  void for_each_word(std::string_view text, const std::function<void(const Word&)>& visit) const;
};

}  // namespace rondo::tokens
