#include "rondo/models/text/pre_tokenizer.h"

#include <algorithm>
#include <string>

namespace rondo::tokens {
namespace {

using Visit = std::function<void(const Word&)>;

void cut(const PreTokenizer::Split& split, const Word& word, const Visit& visit) {
  const auto keep = [&](ByteRange range) {
    if (range.begin == range.end) return;
    visit({word.bytes.substr(range.begin, range.end - range.begin), word.locate(range).begin,
           word.prefixed && range.begin == 0});
  };
  std::size_t done = 0;
  split.pattern.for_each_match(word.bytes, [&](ByteRange match) {
    if (split.keep_rest) keep({done, match.begin});
    if (split.keep_matches) keep(match);
    done = match.end;
  });
  if (split.keep_rest) keep({done, word.bytes.size()});
}

void cut_all(std::span<const PreTokenizer::Split> splits, const Word& word, const Visit& visit) {
  if (splits.empty()) return visit(word);
  cut(splits.front(), word, [&](const Word& part) { cut_all(splits.subspan(1), part, visit); });
}

}  // namespace

ByteRange Word::locate(ByteRange range) const {
  if (!prefixed) return {begin + range.begin, begin + range.end};
  return {begin + std::max<std::size_t>(range.begin, 1) - 1,
          begin + std::max<std::size_t>(range.end, 2) - 1};
}

PreTokenizer::Split PreTokenizer::gpt2_words() {
  return {Pattern(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)")};
}

PreTokenizer::Split PreTokenizer::metaspace_words() { return {Pattern("\u2581[^\u2581]*")}; }

PreTokenizer::Split PreTokenizer::digits(bool one_by_one) {
  return {Pattern(one_by_one ? R"(\p{N})" : R"(\p{N}+)")};
}

void PreTokenizer::for_each_word(std::string_view text, const Visit& visit) const {
  if (text.empty()) return;
  std::string spaced;
  cut_all(splits, {text}, [&](Word word) {
    if (add_prefix_space && word.bytes.front() != ' ') {
      word.bytes = spaced.assign(1, ' ').append(word.bytes);
      word.prefixed = true;
    }
    if (last_split) return cut(*last_split, word, visit);
    visit(word);
  });
}

}  // namespace rondo::tokens
