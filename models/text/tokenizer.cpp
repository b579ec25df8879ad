#include "rondo/models/text/tokenizer.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

#include "rondo/models/text/tokenizer_spec.h"
#include "rondo/models/text/unicode.h"

namespace rondo {

using tokens::AddedToken;
using tokens::Bpe;
using tokens::NormalizedText;

namespace {

std::string_view slice(std::string_view text, ByteRange range) {
  return text.substr(range.begin, range.end - range.begin);
}

ByteRange shift(ByteRange range, std::size_t by) { return {range.begin + by, range.end + by}; }

// Of a token such as "<0x0A>".
std::optional<char> byte_of(std::string_view token) {
  unsigned byte = 0;
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>') ||
      std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5])
    return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(tokens::TokenizerSpec from) : spec(std::move(from)), size(spec.bpe.size()) {
    for (const AddedToken& token : spec.added_tokens) {
      added_by_id[token.id] = &token;
      added_ids[token.content] = token.id;
      size = std::max(size, token.id + 1);
      AddedToken sought = token;
      if (token.normalized) sought.content = NormalizedText(token.content, spec.normal_form).text();
      added_texts[token.id] = sought.content;
      (token.normalized ? normalized_finder : raw_finder).add(std::move(sought));
    }
  }

  /// The whole pipeline: added tokens, normalisation, added tokens again, words, merges.
  Encoding encode(std::string_view text, bool with_offsets) const {
    tokens::check_utf8(text);
    Encoding result;
    Bpe::Encoder encoder(spec.bpe);

    const auto add = [&](std::int32_t id, ByteRange range) {
      result.ids.push_back(id);
      if (with_offsets) result.offsets.push_back(range);
    };
    const auto encode_stretch = [&](ByteRange stretch) {
      const NormalizedText normalized(slice(text, stretch), spec.normal_form);
      const auto add_normalized = [&](std::int32_t id, ByteRange range) {
        add(id, with_offsets ? shift(normalized.source_of(range), stretch.begin) : range);
      };
      const auto encode_words = [&](ByteRange range) {
        const std::string_view part = slice(normalized.text(), range);
        const NormalizedText spaced(part, metaspaces_for(part, stretch.begin + range.begin == 0));
        const bool is_changed = with_offsets && spec.bpe.has_byte_fallback();
        spec.pre_tokenizer.for_each_word(spaced.text(), [&](const auto& word) {
          for (const Bpe::Piece& piece : encoder.encode(word.bytes)) {
            const ByteRange own = word.locate(piece.range);
            add_normalized(piece.id, shift(is_changed ? spaced.source_of(own) : own, range.begin));
          }
        });
      };
      normalized_finder.split(normalized.text(), encode_words, add_normalized);
    };
    raw_finder.split(text, encode_stretch, add);
    return result;
  }

  tokens::NormalForm metaspaces_for(std::string_view text, bool is_first) const {
    using Prepend = tokens::PreTokenizer::Prepend;
    const std::optional<Prepend>& scheme = spec.pre_tokenizer.metaspace;
    const bool wants_one = scheme == Prepend::always || (scheme == Prepend::first && is_first);
    const bool has_one = text.starts_with(' ') || text.starts_with(tokens::kMetaspace);
    return {.prepends_metaspace = wants_one && !has_one, .replaces_spaces = scheme.has_value()};
  }

  std::string_view token(std::int32_t id) const {
    const auto found = added_texts.find(id);
    return found != added_texts.end() ? std::string_view(found->second) : spec.bpe.token(id);
  }

  const AddedToken* added(std::int32_t id) const {
    const auto found = added_by_id.find(id);
    return found == added_by_id.end() ? nullptr : found->second;
  }

  tokens::TokenizerSpec spec;
  std::int32_t size;
  tokens::AddedTokenFinder raw_finder;
  tokens::AddedTokenFinder normalized_finder;
  std::unordered_map<std::int32_t, const AddedToken*> added_by_id;
  /// What each is found as, and decodes to.
  std::unordered_map<std::int32_t, std::string> added_texts;
  std::unordered_map<std::string_view, std::int32_t> added_ids;
};

Tokenizer::Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

Tokenizer Tokenizer::load(const std::filesystem::path& path) {
  return Tokenizer(std::make_shared<const Parts>(tokens::read_tokenizer_spec(path)));
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text) const {
  return parts_->encode(text, /*with_offsets=*/false).ids;
}

Encoding Tokenizer::encode_with_offsets(std::string_view text) const {
  return parts_->encode(text, /*with_offsets=*/true);
}

std::vector<std::int32_t> Tokenizer::add_special_tokens(std::span<const std::int32_t> ids) const {
  std::vector<std::int32_t> result = parts_->spec.prefix;
  result.insert(result.end(), ids.begin(), ids.end());
  result.insert(result.end(), parts_->spec.suffix.begin(), parts_->spec.suffix.end());
  return result;
}

std::string Tokenizer::bytes_of(std::int32_t id) const {
  const std::string_view token = parts_->token(id);
  if (!parts_->spec.bpe.has_byte_fallback()) return tokens::unspell(token);
  if (const std::optional<char> byte = byte_of(token)) return {*byte};
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const bool is_space = token.substr(at).starts_with(tokens::kMetaspace);
    bytes += is_space ? ' ' : token[at];
    at += is_space ? tokens::kMetaspace.size() : 1;
  }
  return bytes;
}

bool Tokenizer::strips_first_space() const { return parts_->spec.strips_first_space; }

std::string Tokenizer::decode(std::span<const std::int32_t> ids) const {
  std::string bytes;
  for (const std::int32_t id : ids) bytes += bytes_of(id);
  if (strips_first_space() && bytes.starts_with(' ')) bytes.erase(0, 1);
  return tokens::repair_utf8(bytes);
}

std::optional<std::int32_t> Tokenizer::token_id(std::string_view text) const {
  const auto added = parts_->added_ids.find(text);
  if (added != parts_->added_ids.end()) return added->second;
  return parts_->spec.bpe.id(parts_->spec.bpe.spelled(text));
}

bool Tokenizer::is_special(std::int32_t id) const {
  const AddedToken* added = parts_->added(id);
  return added != nullptr && added->special;
}

std::int32_t Tokenizer::size() const { return parts_->size; }

}  // namespace rondo
