#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rondo/core/json.h"
#include "rondo/models/text/conversation.h"
#include "rondo/tools/data/fields.h"

namespace rondo {

/// What a row says, whatever its fields are called. No tokenizer has seen it yet.
struct Example {
  /// Never an exchange, which becomes a conversation.
  RowKind kind = RowKind::ids;
  /// It has nothing to train on, and a warning says why.
  bool is_passed_over = false;
  /// The field that messages blame.
  std::string_view field;

  std::vector<std::int32_t> input_ids;
  std::vector<std::int32_t> labels;
  /// A document is all `text`. A completion is the `text` after its `prompt`.
  std::string prompt;
  std::string text;
  Conversation conversation;
  Json template_args = Json::object();

  /// Each completes "3 rows ...", such as "with the field `id`, which is not used".
  std::vector<std::string> warnings;
  /// Those for which it has the column that --column names.
  FieldSet renamed;
};

/// A field's number that is no small integer becomes its text, so 1.50 is not trained on as 1.5.
Json parse_row(std::string_view json);

/// An InputError names the field and the form expected.
Example read_example(const Json& row, const Columns& columns, std::int64_t vocab_size);

}  // namespace rondo
