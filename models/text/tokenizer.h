#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rondo {

/// The bytes [begin, end) of a text.
struct ByteRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  friend bool operator==(const ByteRange&, const ByteRange&) = default;
};

struct Encoding {
  std::vector<std::int32_t> ids;
  /// Where each token came from in the text as given. Neither end ever decreases. A range covers
  /// whole characters, so tokens that share a character, or characters that normalisation merged or
  /// reordered, overlap. An added token's range includes the white space that it strips.
  std::vector<ByteRange> offsets;
};

/// Byte-level BPE, or SentencePiece's with byte fallback, with the ids of Hugging Face's
/// `tokenizers`. Immutable: threads may share one, and copies are cheap. A character newer than the
/// system's PCRE2 (Unicode 14 in 10.42) counts as no letter or digit, so the words around it may be
/// cut differently.
class Tokenizer {
 public:
  /// Reads a `tokenizer.json`. A part that is not implemented is an InputError that names it.
  /// As in transformers 5, a `tokenizer_config.json` beside it can add tokens, and its classes
  /// GPT2Tokenizer and LlamaTokenizer replace the file's normaliser and pre-tokenizer by their own.
  static Tokenizer load(const std::filesystem::path& path);

  /// Recognises added tokens in `text`, and adds none. Invalid UTF-8 is an InputError.
  std::vector<std::int32_t> encode(std::string_view text) const;
  Encoding encode_with_offsets(std::string_view text) const;

  /// `ids` with what the post-processor puts around one sequence, such as BOS.
  std::vector<std::int32_t> add_special_tokens(std::span<const std::int32_t> ids) const;

  /// Keeps special tokens, and skips ids that have no token, since models pad their vocabularies.
  /// Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const std::int32_t> ids) const;
  /// What one token adds to a text, which may be part of a character.
  std::string bytes_of(std::int32_t id) const;
  /// Whether `decode` drops a space at the start, as one that the tokenizer added.
  bool strips_first_space() const;

  /// The id of the one token that decodes to `text`, such as "<|im_end|>" or " the".
  std::optional<std::int32_t> token_id(std::string_view text) const;
  /// Whether `id` is an added token that is marked special.
  bool is_special(std::int32_t id) const;
  /// The largest id, plus one.
  std::int32_t size() const;

 private:
  struct Parts;
  explicit Tokenizer(std::shared_ptr<const Parts> parts);

  std::shared_ptr<const Parts> parts_;
};

}  // namespace rondo
