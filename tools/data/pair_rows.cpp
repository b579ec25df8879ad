#include "rondo/tools/data/pair_rows.h"

#include <algorithm>

#include "rondo/core/check.h"

namespace rondo {
namespace {

constexpr std::array kPrompts = {"prompt", "messages", "conversations", "conversation"};
constexpr std::array kQuestions = {"instruction", "question", "query", "input"};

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
    if ((first.contains("role") && (first.contains("content") || first.contains("tool_calls"))) ||
        (first.contains("from") && first.contains("value")))
      value = inner;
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

// Answers that are whole conversations bring their own, unless `prompt` has more before it.
Json take_prompt(Json& row, std::array<Json, 2>& answers) {
  Json prompt = answers[0].is_array() ? take_common_messages(answers) : Json::array();
  for (const char* key : kPrompts) {
    const Json given = decoded(take(row, key));
    const bool ends_with_it = given.is_array() && given.size() > prompt.size() &&
                              std::equal(prompt.crbegin(), prompt.crend(), given.crbegin());
    if ((prompt.empty() || ends_with_it) && !given.is_null()) prompt = given;
  }
  return prompt;
}

// If each is one message that has nothing but its text.
void make_texts(std::array<Json, 2>& answers) {
  const auto is_plain = [](const Json& answer) {
    return answer.is_array() && answer.size() == 1 && answer[0].size() == 2 &&
           answer[0].is_object() && answer[0].value("role", Json()) == "assistant" &&
           answer[0].value("content", Json()).is_string();
  };
  if (!std::ranges::all_of(answers, is_plain)) return;
  for (Json& answer : answers) answer = Json(answer[0]["content"]);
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
  std::string empty_prompt;
  for (const auto& [key, value] : row.items()) {
    const Columns::Meaning meaning = columns.meaning_of(key);
    if (meaning.rank == meaning.renamed) renamed.insert(meaning.field);
    if (is_blank(value) || value == Json::array()) {
      if (std::ranges::count(kPrompts, meaning.field) +
              std::ranges::count(kQuestions, meaning.field) >
          0)
        empty_prompt = key;
      continue;
    }
    if (meaning.rank == meaning.renamed || !renamed.contains(meaning.field))
      rest[meaning.field.empty() ? key : std::string(meaning.field)] = value;
  }
  RONDO_CHECK(has(rest, "chosen") && has(rest, "rejected"),
              "`{}` is missing or empty. --loss dpo needs `chosen` and `rejected`; name others "
              "with --column chosen=NAME.",
              has(rest, "chosen") ? "rejected" : "chosen");
  std::array answers = {decoded(take(rest, "chosen")), decoded(take(rest, "rejected"))};
  RONDO_CHECK(
      answers[0].type() == answers[1].type() && (answers[0].is_array() || answers[0].is_string()),
      "`chosen` and `rejected` must both be text, or both messages");

  Json prompt = take_prompt(rest, answers);
  for (const char* key : {"text", "completion", "response", "output", "answer", "solution"})
    rest.erase(key);
  const auto* question =
      std::ranges::find_if(kQuestions, [&](const char* key) { return has(rest, key); });
  const bool is_asked = prompt.empty() && question != kQuestions.end();
  const bool has_context =
      prompt.is_string() && std::ranges::any_of(std::array{"system", "input", "context", "history"},
                                                [&](const char* key) { return has(rest, key); });
  if (is_asked || has_context) make_texts(answers);
  const bool are_texts = answers[0].is_string();
  if (is_asked) {
    prompt = take(rest, *question);
  } else if (prompt.empty()) {
    RONDO_CHECK(empty_prompt.empty(), "`{}` is empty", empty_prompt);
    RONDO_CHECK(are_texts, "the row has no `prompt`, and its answers do not begin with one");
    prompt = take_common_text(answers);
  }
  const char* answer = are_texts && (is_asked || has_context) ? "response" : "completion";
  rest["prompt"] = prompt;
  std::array rows = {rest, rest};
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i][answer] = answers[i];
  return rows;
}

}  // namespace rondo
