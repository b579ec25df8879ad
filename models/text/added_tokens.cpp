#include "rondo/models/text/added_tokens.h"

#include <algorithm>
#include <utility>

#include "rondo/models/text/unicode.h"

namespace rondo::tokens {
namespace {

std::size_t edge(std::size_t node, char byte) {
  return node << 8 | static_cast<unsigned char>(byte);
}

bool adjoins_word(std::string_view text, ByteRange range) {
  return (range.begin > 0 && is_word_character(character_before(text, range.begin).code)) ||
         (range.end < text.size() && is_word_character(character_at(text, range.end).code));
}

std::size_t skip_space_left(std::string_view text, std::size_t at, std::size_t limit) {
  while (at > limit) {
    const Character character = character_before(text, at);
    if (!is_white_space(character.code)) break;
    at -= character.size;
  }
  return at;
}

std::size_t skip_space_right(std::string_view text, std::size_t at) {
  while (at < text.size()) {
    const Character character = character_at(text, at);
    if (!is_white_space(character.code)) break;
    at += character.size;
  }
  return at;
}

}  // namespace

void AddedTokenFinder::add(AddedToken token) {
  first_bytes_.set(static_cast<unsigned char>(token.content.front()));
  std::size_t node = 0;
  for (const char byte : token.content) {
    node = edges_.try_emplace(edge(node, byte), edges_.size() + 1).first->second;
  }
  token_at_node_.try_emplace(node, std::move(token));
}

const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  if (!first_bytes_[static_cast<unsigned char>(text.front())]) return nullptr;
  const AddedToken* longest = nullptr;
  std::size_t node = 0;
  for (const char byte : text) {
    const auto next = edges_.find(edge(node, byte));
    if (next == edges_.end()) break;
    node = next->second;
    const auto token = token_at_node_.find(node);
    if (token != token_at_node_.end()) longest = &token->second;
  }
  return longest;
}

void AddedTokenFinder::split(
    std::string_view text, const std::function<void(ByteRange)>& visit_text,
    const std::function<void(std::int32_t, ByteRange)>& visit_token) const {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    ByteRange range{at, at + token->content.size()};
    at = range.end;
    if (token->single_word && adjoins_word(text, range)) continue;
    if (token->lstrip) range.begin = skip_space_left(text, range.begin, done);
    if (token->rstrip) range.end = skip_space_right(text, std::max(range.end, done));
    if (done < range.begin) visit_text({done, range.begin});
    visit_token(token->id, range);
    done = range.end;
  }
  if (done < text.size()) visit_text({done, text.size()});
}

}  // namespace rondo::tokens
