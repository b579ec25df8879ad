#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "rondo/models/text/tokenizer.h"

namespace rondo::tokens {

/// What SentencePiece's vocabularies have in place of a space.
constexpr std::string_view kMetaspace = "\u2581";

/// NFC, or some of the others.
struct NormalForm {
  bool is_nfc = false;
  bool prepends_metaspace = false;
  bool replaces_spaces = false;
};

/// A text in a normal form, with the way back to the original, which must outlive it.
class NormalizedText {
 public:
  NormalizedText(std::string_view original, NormalForm form);

  std::string_view text() const { return edits_.empty() ? original_ : edited_; }
  /// The whole characters of the original that a non-empty range of `text()` came from.
  ByteRange source_of(ByteRange range) const;

 private:
  struct Edit {
    ByteRange original;
    ByteRange edited;
  };

  void compose();
  void add_metaspaces(NormalForm form);
  void replace(ByteRange range, std::string_view replacement);
  std::size_t last_edit_end() const { return edits_.empty() ? 0 : edits_.back().original.end; }
  ByteRange source_of_byte(std::size_t at) const;

  std::string_view original_;
  std::string edited_;
  std::vector<Edit> edits_;
};

}  // namespace rondo::tokens
