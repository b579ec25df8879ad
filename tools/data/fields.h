#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The fields that a row may have, and which of them make a row of which shape.

namespace rondo {

enum class RowKind {
  ids,
  document,
  conversation,
  /// Continued with no template, unless both parts are lists of messages.
  completion,
  /// One user's message and its answer.
  exchange,
};

struct RowShape {
  RowKind kind;
  /// Empty for a shape of one field.
  std::string_view question;
  std::string_view content;
  std::span<const std::string_view> optional;

  bool uses(std::string_view field) const;
};

using FieldSet = std::set<std::string_view>;

/// For messages: the fields that are expected, and how to name others.
extern const char* const kExpectedFields;

enum class RowUse { training, prompts, pairs };

/// Which field a column or a key stands for, whatever its letter case and spaces.
class Columns {
 public:
  /// Takes ReadOptions::columns, and throws if that names no field.
  explicit Columns(const std::map<std::string, std::string>& renamed = {},
                   RowUse use = RowUse::training);

  struct Meaning {
    /// Empty if it is none.
    std::string_view field;
    /// Of two columns for one field, the higher wins.
    enum Rank { spelt_otherwise, exact, renamed } rank = spelt_otherwise;
  };
  Meaning meaning_of(std::string_view name) const;
  /// The shapes whose needed fields are all there, the likeliest first.
  std::vector<const RowShape*> shapes_of(const FieldSet& fields) const;

 private:
  const FieldSet& known_fields() const;

  RowUse use_;
  std::map<std::string, std::string_view> renamed_;
};

}  // namespace rondo
