#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "rondo/models/text/tokenizer.h"

namespace rondo::tokens {

/// A token that is found in the text before the text is cut into words.
struct AddedToken {
  std::string content;
  std::int32_t id = 0;
  /// Only where no letter, digit or underscore adjoins it.
  bool single_word = false;
  /// Takes the white space on its left, or on its right, with it.
  bool lstrip = false;
  bool rstrip = false;
  /// Looked for after normalisation, not before.
  bool normalized = false;
  bool special = false;
};

/// Finds added tokens: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  void add(AddedToken token);

  /// Goes through `text` in order, visiting each token found and each stretch between them.
  void split(std::string_view text, const std::function<void(ByteRange)>& visit_text,
             const std::function<void(std::int32_t id, ByteRange)>& visit_token) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;

  std::bitset<256> first_bytes_;
  /// A trie whose root is node 0. An edge's key is its parent node and its byte.
  std::unordered_map<std::size_t, std::size_t> edges_;
  std::unordered_map<std::size_t, AddedToken> token_at_node_;
};

}  // namespace rondo::tokens
