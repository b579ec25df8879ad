#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/core/error.h"
#include "rondo/core/json.h"
#include "rondo/tools/data/data_source.h"
#include "rondo/tools/data/fields.h"
#include "rondo/tools/data/prompts.h"

namespace rondo {

struct Sequence {
  std::vector<std::int32_t> input_ids;
  std::vector<std::int32_t> labels;
};

/// A whole row, before it is cut.
struct EncodedRow {
  /// None if it is passed over, several with --split-turns, and two for a pair.
  std::vector<Sequence> sequences;
  /// Then it may be split anywhere.
  bool is_document = false;
  std::optional<std::int32_t> end_of_turn_id;
  /// See Example.
  std::vector<std::string> warnings;
  FieldSet renamed;
};

/// The tokenizer or the template cannot be used. That is no row's fault, so none is skipped for it.
class UnusableModel : public InputError {
 public:
  using InputError::InputError;
};

/// The text of --chat-template, or nothing if that is not given.
std::optional<std::string> read_chat_template(const ReadOptions& options);

/// Turns a row's JSON into tokens and labels. Threads may share one.
class RowEncoder {
 public:
  /// Both must outlive it.
  RowEncoder(const DataOptions& options, const Columns& columns);
  ~RowEncoder();

  /// An InputError begins with `origin`, and names the field.
  EncodedRow encode(std::string_view json, std::string_view origin) const;
  /// All but the row's last answer. `adjust` may change the row first.
  Prompt encode_prompt(std::string_view json, std::string_view origin,
                       const std::function<void(Json&)>& adjust) const;

 private:
  /// The tokenizer and the templates, each loaded by the first row that needs it.
  class Model;

  const Columns& columns_;
  std::unique_ptr<Model> model_;
};

}  // namespace rondo
