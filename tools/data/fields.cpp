#include "rondo/tools/data/fields.h"

#include <fmt/format.h>

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo {
namespace {

constexpr std::string_view kWithIds[] = {"labels", "attention_mask", "loss_mask", "completion_mask",
                                         "assistant_masks"};
constexpr std::string_view kWithMessages[] = {"system", "tools", "chat_template_kwargs"};
constexpr std::string_view kWithQuestion[] = {"system", "tools",   "chat_template_kwargs",
                                              "input",  "context", "history"};

constexpr RowShape kShapes[] = {
    {RowKind::conversation, "", "messages", kWithMessages},
    {RowKind::document, "", "text", {}},
    {RowKind::ids, "", "input_ids", kWithIds},
    {RowKind::conversation, "", "conversations", kWithMessages},
    {RowKind::conversation, "", "conversation", kWithMessages},
    {RowKind::exchange, "instruction", "output", kWithQuestion},
    {RowKind::exchange, "instruction", "response", kWithQuestion},
    {RowKind::completion, "prompt", "completion", kWithMessages},
    {RowKind::exchange, "problem", "solution", kWithQuestion},
    {RowKind::exchange, "question", "response", kWithQuestion},
    {RowKind::exchange, "question", "answer", kWithQuestion},
    {RowKind::exchange, "prompt", "response", kWithQuestion},
    {RowKind::exchange, "query", "response", kWithQuestion},
    {RowKind::exchange, "input", "output", kWithQuestion},
};

const FieldSet& all_fields() {
  static const FieldSet kAll = [] {
    FieldSet all = {"weight", "loss_weight"};
    for (const RowShape& shape : kShapes) {
      all.insert({shape.question, shape.content});
      all.insert(shape.optional.begin(), shape.optional.end());
    }
    all.erase("");
    return all;
  }();
  return kAll;
}

// " Input IDs" gives "input_ids".
std::string plain_name(std::string_view name) {
  std::string plain;
  for (const char letter : jinja::is_utf8(name) ? jinja::strip(name) : name) {
    plain += letter == ' ' || letter == '-'   ? '_'
             : letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a')
                                              : letter;
  }
  return plain;
}

}  // namespace

const char* const kExpectedFields =
    "Expected `messages`, `conversations`, `text`, `input_ids`, `instruction` and `output`, "
    "`prompt` and `completion`, or `question` and `answer`. Name others with --column, as in "
    "--column text=NAME";

bool RowShape::uses(std::string_view field) const {
  return !field.empty() &&
         (field == question || field == content || std::ranges::count(optional, field) > 0);
}

std::vector<const RowShape*> Columns::shapes_of(const FieldSet& fields) const {
  static constexpr RowShape kPair = {RowKind::completion, "chosen", "rejected", {}};
  std::vector<const RowShape*> shapes;
  if (fields.contains(kPair.question) && fields.contains(kPair.content)) shapes.push_back(&kPair);
  for (const RowShape& shape : kShapes) {
    if (fields.contains(shape.content) &&
        (shape.question.empty() || fields.contains(shape.question)))
      shapes.push_back(&shape);
  }
  for (const RowShape& shape : kShapes) {
    if (use_ == RowUse::prompts && fields.contains(shape.question) &&
        !fields.contains(shape.content))
      shapes.push_back(&shape);
  }
  return shapes;
}

const FieldSet& Columns::known_fields() const {
  static const FieldSet kWithPairs = [] {
    FieldSet all = all_fields();
    all.insert({"chosen", "rejected"});
    return all;
  }();
  return use_ == RowUse::pairs ? kWithPairs : all_fields();
}

Columns::Columns(const std::map<std::string, std::string>& renamed, RowUse use) : use_(use) {
  for (const auto& [field, column] : renamed) {
    const auto known = known_fields().find(field);
    RONDO_CHECK(known != known_fields().end(),
                "--column {}={}: there is no field `{}`. Write FIELD=COLUMN, with one of: {}.",
                field, column, field, fmt::join(known_fields(), ", "));
    RONDO_CHECK(renamed_.emplace(plain_name(column), *known).second,
                "--column takes `{}` for two fields. Keep one.", column);
  }
}

Columns::Meaning Columns::meaning_of(std::string_view name) const {
  const std::string plain = plain_name(name);
  if (const auto found = renamed_.find(plain); found != renamed_.end())
    return {found->second, Meaning::renamed};
  const auto found = known_fields().find(plain == "system_prompt" ? "system" : plain);
  if (found == known_fields().end()) return {};
  return {*found, *found == name ? Meaning::exact : Meaning::spelt_otherwise};
}

}  // namespace rondo
