#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/tools/train/dataset.h"

namespace rondo {

/// A whole row, before it is cut.
struct EncodedRow {
  std::vector<std::int32_t> input_ids;
  std::vector<std::int32_t> labels;
  std::optional<std::int32_t> end_of_turn_id;
  /// Each completes "3 rows ...", such as "with the field `id`, which is not used".
  std::vector<std::string> warnings;
};

/// Turns one line of JSONL into tokens and labels. Threads may share one.
class RowEncoder {
 public:
  explicit RowEncoder(DataOptions options);
  ~RowEncoder();

  /// An InputError begins with `origin`, and names the field.
  EncodedRow encode(std::string_view line, std::string_view origin) const;

 private:
  using Json = nlohmann::ordered_json;
  /// The tokenizer and the templates, each loaded by the first row that needs it.
  struct Model;

  EncodedRow encode_object(const Json& row) const;
  EncodedRow encode_ids(const Json& row) const;
  EncodedRow encode_text(const Json& row) const;
  EncodedRow encode_conversation(const Json& row) const;
  void check_tokens(const EncodedRow& row, std::string_view field) const;

  DataOptions options_;
  std::unique_ptr<Model> model_;
};

}  // namespace rondo
