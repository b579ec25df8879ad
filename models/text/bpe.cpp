#include "rondo/models/text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>

#include "rondo/core/check.h"
#include "rondo/models/text/unicode.h"

namespace rondo::tokens {
namespace {

/// Printable Latin-1 bytes spell themselves; the other 68 take the characters from U+0100 on.
struct Alphabet {
  std::array<char32_t, 256> characters{};
  std::array<int, 256 + 68> bytes{};

  constexpr Alphabet() {
    bytes.fill(-1);
    char32_t spare = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      characters[byte] = printable ? byte : spare++;
      bytes[characters[byte]] = byte;
    }
  }
};
constexpr Alphabet kAlphabet;

}  // namespace

std::string spell(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) {
    const char32_t code = kAlphabet.characters[static_cast<unsigned char>(byte)];
    if (code < 0x80) {
      token += byte;
    } else {
      append_utf8(code, token);
    }
  }
  return token;
}

std::string unspell(std::string_view token) {
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const auto [code, size] = character_at(token, at);
    if (code >= kAlphabet.bytes.size() || kAlphabet.bytes[code] < 0) return std::string(token);
    bytes += static_cast<char>(kAlphabet.bytes[code]);
    at += size;
  }
  return bytes;
}

Bpe::Bpe(BpeTables&& tables)
    : merges_(std::bit_ceil(2 * tables.merges.size() + 1)),
      ignore_merges_(tables.ignore_merges),
      has_byte_fallback_(tables.has_byte_fallback) {
  std::int32_t largest = kNone;
  for (const auto& entry : tables.vocabulary) largest = std::max(largest, entry.second);
  tokens_.resize(largest + 1);
  ids_.reserve(tables.vocabulary.size());
  for (auto& [text, number] : tables.vocabulary) {
    RONDO_CHECK(tokens_[number].empty(), "the tokens '{}' and '{}' both have the id {}",
                tokens_[number], text, number);
    tokens_[number] = std::move(text);
    ids_[tokens_[number]] = number;
  }
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = id(has_byte_fallback_ ? fmt::format("<0x{:02X}>", byte)
                                            : spell(std::string(1, static_cast<char>(byte))))
                          .value_or(kNone);
  }

  std::int32_t rank = 0;
  for (const auto& pair : tables.merges) {
    const auto known = [&](std::string_view text) {
      const std::optional<std::int32_t> found = id(text);
      RONDO_CHECK(found, "the merge of '{}' and '{}' needs '{}', which is not in the vocabulary",
                  pair.first, pair.second, text);
      return *found;
    };
    const Merge merge{known(pair.first), known(pair.second), rank++,
                      known(pair.first + pair.second)};
    merges_[slot(merge.left, merge.right)] = merge;
  }
}

std::optional<std::int32_t> Bpe::id(std::string_view token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::string_view Bpe::token(std::int32_t id) const {
  return id >= 0 && id < size() ? tokens_[id] : std::string_view();
}

bool Bpe::has_every_byte() const {
  return std::find(byte_ids_.begin(), byte_ids_.end(), kNone) == byte_ids_.end();
}

std::size_t Bpe::slot(std::int32_t left, std::int32_t right) const {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const std::uint64_t key = static_cast<std::uint64_t>(left) << 24 ^ right;
  for (std::size_t probe = key * kGoldenRatio >> 40;; ++probe) {
    const std::size_t at = probe & (merges_.size() - 1);
    const Merge& merge = merges_[at];
    if (merge.left == kNone || (merge.left == left && merge.right == right)) return at;
  }
}

std::span<const Bpe::Piece> Bpe::Encoder::encode(std::string_view word) {
  RONDO_CHECK(word.size() < std::numeric_limits<std::int32_t>::max(),
              "a word of {} is too long to tokenise", format_bytes(word.size()));
  pieces_.clear();
  if (const auto whole = bpe_.ignore_merges_ ? bpe_.id(bpe_.spelled(word)) : std::nullopt) {
    pieces_.push_back({*whole, {0, word.size()}});
    return pieces_;
  }

  symbols_.clear();
  for (std::size_t at = 0; at < word.size();) {
    Piece piece{bpe_.byte_ids_[static_cast<unsigned char>(word[at])], {at, at + 1}};
    if (bpe_.has_byte_fallback_ && !is_continuation(word[at])) {
      const std::size_t size = character_at(word, at).size;
      if (const auto whole = bpe_.id(word.substr(at, size))) piece = {*whole, {at, at + size}};
    }
    const auto index = static_cast<std::int32_t>(symbols_.size());
    if (piece.id != kNone) symbols_.push_back({piece, index - 1, index + 1});
    at = piece.range.end;
  }
  if (symbols_.empty()) return {};
  symbols_.back().next = kNone;

  merge_all();
  for (std::int32_t at = 0; at != kNone; at = symbols_[at].next) {
    pieces_.push_back(symbols_[at].piece);
  }
  return pieces_;
}

void Bpe::Encoder::propose(std::int32_t left) {
  if (left == kNone || symbols_[left].next == kNone) return;
  const std::int32_t right_id = symbols_[symbols_[left].next].piece.id;
  const Merge& merge = bpe_.merges_[bpe_.slot(symbols_[left].piece.id, right_id)];
  if (merge.id == kNone) return;
  heap_.push_back({merge.rank, left, merge.left, right_id, merge.id});
  std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
}

void Bpe::Encoder::merge_all() {
  for (std::int32_t at = 0; at < std::ssize(symbols_); ++at) propose(at);
  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
    const Candidate best = heap_.back();
    heap_.pop_back();

    // An earlier merge may have taken either half.
    Symbol& left = symbols_[best.left];
    if (left.piece.id != best.left_id || left.next == kNone) continue;
    Symbol& right = symbols_[left.next];
    if (right.piece.id != best.right_id) continue;

    left.piece = {best.merged_id, {left.piece.range.begin, right.piece.range.end}};
    left.next = right.next;
    right.piece.id = kNone;
    if (left.next != kNone) symbols_[left.next].previous = best.left;
    propose(left.previous);
    propose(best.left);
  }
}

}  // namespace rondo::tokens
