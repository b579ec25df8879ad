#include "rondo/tools/data/pair_rows.h"

#include <algorithm>

#include "rondo/core/check.h"

namespace rondo {
namespace {

bool has(const Json& row, const char* key) { return row.contains(key); }

Json take(Json& row, const char* key) {
  Json value = row.value(key, Json());
  row.erase(key);
  return value;
}

// A table has messages as their JSON text. One message stands for a list of it.
Json decoded(Json value) {
  if (value.is_string() && Json::accept(value.get_ref<const std::string&>())) {
    const Json inner = parse_json(value.get_ref<const std::string&>(), "an answer");
    const Json& first = inner.is_array() && !inner.empty() ? inner.front() : inner;
    if (first.contains("role") || first.contains("from")) value = inner;
  }
  return value.is_object() ? Json::array({value}) : value.is_number() ? Json(value.dump()) : value;
}

// Moves what both begin with to the result, and leaves each at least its last message.
Json take_common_messages(std::array<Json, 2>& answers) {
  Json common = Json::array();
  while (answers[0].size() > 1 && answers[1].size() > 1 && answers[0][0] == answers[1][0]) {
    common.push_back(answers[0][0]);
    for (Json& answer : answers) answer.erase(0);
  }
  return common;
}

// Up to the last space or line break before they part, so that no word is cut.
Json take_common_text(std::array<Json, 2>& answers) {
  const std::string first = answers[0];
  const std::string second = answers[1];
  const std::size_t same = std::ranges::mismatch(first, second).in1 - first.begin();
  const std::size_t cut = same == 0 ? std::string::npos : first.find_last_of(" \n", same - 1);
  RONDO_CHECK(cut != std::string::npos && cut > 0,
              "the row has no `prompt`, and its answers do not begin with one. Name it with "
              "--column prompt=NAME.");
  answers = {first.substr(cut), second.substr(cut)};
  return first.substr(0, cut);
}

}  // namespace

std::array<Json, 2> split_pair(const Json& row, const Columns& columns, FieldSet& renamed) {
  RONDO_CHECK(row.is_object(), "expected an object, found {:.60}", row.dump());
  Json rest = Json::object();
  for (const auto& [key, value] : row.items()) {
    const Columns::Meaning meaning = columns.meaning_of(key);
    if (meaning.rank == meaning.renamed) renamed.insert(meaning.field);
    if (value.is_null() || value == "") continue;
    if (meaning.rank == meaning.renamed || !renamed.contains(meaning.field))
      rest[meaning.field.empty() ? key : std::string(meaning.field)] = value;
  }
  RONDO_CHECK(has(rest, "chosen") && has(rest, "rejected"),
              "`{}` is missing or empty. --loss dpo needs `chosen` and `rejected`; name others "
              "with --column chosen=NAME.",
              has(rest, "chosen") ? "rejected" : "chosen");
  std::array answers = {decoded(take(rest, "chosen")), decoded(take(rest, "rejected"))};
  const bool are_messages = answers[0].is_array();
  RONDO_CHECK(answers[0].type() == answers[1].type() && (are_messages || answers[0].is_string()),
              "`chosen` and `rejected` must both be text, or both messages");

  // Answers that are whole conversations bring their own prompt.
  Json prompt = are_messages ? take_common_messages(answers) : Json::array();
  for (const char* key : {"prompt", "messages", "conversations", "conversation"}) {
    const Json given = take(rest, key);
    if (prompt.empty() && !given.is_null()) prompt = decoded(given);
  }
  for (const char* key : {"text", "completion", "response", "output", "answer", "solution"})
    rest.erase(key);
  const bool is_asked = std::ranges::any_of(std::array{"instruction", "question", "query"},
                                            [&](const char* key) { return has(rest, key); });
  const bool has_context =
      prompt.is_string() && (has(rest, "system") || has(rest, "input") || has(rest, "context"));
  if (prompt.empty() && !is_asked && !are_messages) prompt = take_common_text(answers);
  if (prompt.empty() && are_messages) {
    for (const char* key : {"instruction", "question", "query"}) {
      if (prompt.empty() && has(rest, key)) prompt = take(rest, key);
    }
    RONDO_CHECK(!prompt.empty(), "the row has no `prompt`, and its answers do not begin with one");
  }
  const char* answer = !are_messages && (prompt.empty() || has_context) ? "response" : "completion";
  if (!prompt.empty()) rest["prompt"] = prompt;
  std::array rows = {rest, rest};
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i][answer] = answers[i];
  return rows;
}

}  // namespace rondo
