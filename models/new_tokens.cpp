#include "rondo/models/new_tokens.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/models/text/jinja/strings.h"
#include "rondo/models/text/tokenizer.h"

namespace rondo {
namespace {

constexpr std::size_t kMostTokens = 100'000;

std::vector<std::string> read_texts(const std::filesystem::path& file) {
  std::string text = read_file(file);
  RONDO_CHECK(jinja::is_utf8(text) && text.find('\0') == std::string::npos,
              "{} is not UTF-8. Save it in that encoding.", file.string());
  if (file.extension() == ".json" || file.extension() == ".JSON") {
    const Json list = parse_json(text, file.string());
    RONDO_CHECK(list.is_array() && std::all_of(list.begin(), list.end(),
                                               [](const Json& item) {
                                                 return item.is_string() && !is_blank(item);
                                               }),
                "{}: expected a list of strings, none of them empty", file.string());
    return list;
  }
  std::vector<std::string> texts;
  std::istringstream lines(
      jinja::replace_text(jinja::replace_text(text, "\xEF\xBB\xBF", "", -1), "\r", "\n", -1));
  for (std::string line; std::getline(lines, line);) {
    if (const std::string_view token = jinja::strip(line); !token.empty())
      texts.emplace_back(token);
  }
  return texts;
}

}  // namespace

NewTokens read_new_tokens(const std::filesystem::path& file, const std::filesystem::path& folder,
                          const Log& log) {
  const std::vector<std::string> texts = read_texts(file);
  RONDO_CHECK(!texts.empty() && texts.size() <= kMostTokens,
              "{} has {} tokens. Give --add-tokens from 1 to 100,000, one on each line.",
              file.string(), texts.size());
  const Tokenizer tokenizer = Tokenizer::load(folder / "tokenizer.json");
  NewTokens tokens{tokenizer.size()};
  std::set<std::string_view> seen;
  std::vector<std::string_view> known;
  for (const std::string& text : texts) {
    if (!seen.insert(text).second) continue;
    if (tokenizer.token_id(text)) {
      known.emplace_back(text);
    } else {
      tokens.texts.push_back(text);
    }
  }
  if (!known.empty() && log.warning) {
    log.warning(fmt::format(
        "{}: the tokenizer has {} of them already, such as '{:.60}', and those stay as they are",
        file.string(), known.size(), known.front()));
  }
  return tokens;
}

void check_ids(const NewTokens& tokens, const std::filesystem::path& folder) {
  const Tokenizer tokenizer = Tokenizer::load(folder / "tokenizer.json");
  std::int64_t id = tokens.first_id;
  for (const std::string& text : tokens.texts) {
    RONDO_CHECK(std::ranges::count(tokenizer.encode(text), id++) == 1,
                "--add-tokens has '{:.60}', which is how the vocabulary spells another token, and "
                "would take that one's id. Leave it out.",
                text);
  }
}

Json entries_of(const NewTokens& tokens) {
  Json::object_t entries;
  for (const std::string& text : tokens.texts) {
    const Json entry = {
        {"content", text},     {"single_word", false},
        {"lstrip", false},     {"rstrip", false},
        {"normalized", false}, {"special", text.starts_with("<|") && text.ends_with("|>")}};
    entries.emplace_back(std::to_string(tokens.first_id + std::ssize(entries)), entry);
  }
  return entries;
}

}  // namespace rondo
