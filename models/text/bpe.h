#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "rondo/models/text/tokenizer.h"

namespace rondo::tokens {

/// A vocabulary writes each byte as one printable character: " the" is spelled "Ġthe".
std::string spell(std::string_view bytes);
/// The reverse. A token with a character that spells no byte stands for itself.
std::string unspell(std::string_view token);

struct BpeTables {
  std::vector<std::pair<std::string, std::int32_t>> vocabulary;
  /// The first has the highest priority.
  std::vector<std::pair<std::string, std::string>> merges;
  /// A word that is in the vocabulary is one token, whatever the merges would make of it.
  bool ignore_merges = false;
  /// SentencePiece's kind: tokens are spelled as they are, and a word starts as its characters. One
  /// that has no token becomes its bytes' tokens, "<0x0A>" and the like.
  bool has_byte_fallback = false;
};

/// Byte-pair encoding. Tokens are passed as the vocabulary spells them.
class Bpe {
 public:
  explicit Bpe(BpeTables&& tables);
  Bpe(Bpe&&) = default;

  std::optional<std::int32_t> id(std::string_view token) const;
  /// Empty for an id that has no token.
  std::string_view token(std::int32_t id) const;
  std::int32_t token_count() const { return static_cast<std::int32_t>(ids_.size()); }
  /// The largest id, plus one.
  std::int32_t size() const { return static_cast<std::int32_t>(tokens_.size()); }
  bool has_every_byte() const;
  bool has_byte_fallback() const { return has_byte_fallback_; }
  /// From a text's bytes to a token.
  std::string spelled(std::string_view bytes) const {
    return has_byte_fallback_ ? std::string(bytes) : spell(bytes);
  }

  struct Piece {
    std::int32_t id;
    ByteRange range;
  };

  /// Holds the buffers that one thread reuses from word to word.
  class Encoder {
   public:
    explicit Encoder(const Bpe& bpe) : bpe_(bpe) {}

    /// Takes O(n log n) time. Drops bytes that have no token, as `tokenizers` does. The result
    /// lasts until the next call.
    std::span<const Piece> encode(std::string_view word);

   private:
    /// A node of a linked list. Merging keeps the left node, and sets the right one's id to kNone.
    struct Symbol {
      Piece piece;
      std::int32_t previous;
      std::int32_t next;
    };
    struct Candidate {
      std::int32_t rank;
      std::int32_t left;
      std::int32_t left_id;
      std::int32_t right_id;
      std::int32_t merged_id;

      bool operator>(const Candidate& other) const {
        return rank != other.rank ? rank > other.rank : left > other.left;
      }
    };

    void propose(std::int32_t left);
    void merge_all();

    const Bpe& bpe_;
    std::vector<Symbol> symbols_;
    std::vector<Candidate> heap_;
    std::vector<Piece> pieces_;
  };

 private:
  static constexpr std::int32_t kNone = -1;

  struct Merge {
    std::int32_t left = kNone;
    std::int32_t right = kNone;
    std::int32_t rank = 0;
    std::int32_t id = kNone;
  };

  /// Where this pair is in `merges_`, or the free slot where it would go.
  std::size_t slot(std::int32_t left, std::int32_t right) const;

  std::vector<std::string> tokens_;
  /// The keys point into `tokens_`.
  std::unordered_map<std::string_view, std::int32_t> ids_;
  std::array<std::int32_t, 256> byte_ids_{};
  /// A hash table with linear probing, at most half full: the inner loop's only look-up.
  std::vector<Merge> merges_;
  bool ignore_merges_;
  bool has_byte_fallback_;
};

}  // namespace rondo::tokens
