#include "rondo/core/check.h"
#include "rondo/tools/data/row_reader.h"

namespace rondo {
namespace {

// Finds where a value ends by its brackets and quotes alone. Parsing it comes later.
class Nesting {
 public:
  bool is_closed() const { return depth_ <= 0 && !in_string_; }

  void add(char letter) {
    if (in_string_) {
      // No string has a line break, so a lost quote spoils only its own row.
      in_string_ = letter != '\n' && (is_escaped_ || letter != '"');
      is_escaped_ = in_string_ && !is_escaped_ && letter == '\\';
      return;
    }
    in_string_ = letter == '"';
    if (letter == '{' || letter == '[') ++depth_;
    if (letter == '}' || letter == ']') --depth_;
  }

 private:
  std::int64_t depth_ = 0;
  bool in_string_ = false;
  bool is_escaped_ = false;
};

// A row is a line, so a bad one cannot affect the next.
class LineReader final : public RowReader {
 public:
  explicit LineReader(TextInput input) : input_(std::move(input)) {}

  std::optional<RawRow> next() override {
    if (!input_.skip_space()) return std::nullopt;
    RawRow row{input_.line(), std::string(input_.peek_line())};
    input_.skip(row.json.size());
    return row;
  }

 private:
  TextInput input_;
};

// Objects in any layout, each by itself or in arrays.
class ValueReader final : public RowReader {
 public:
  explicit ValueReader(TextInput input) : input_(std::move(input)) {}

  std::optional<RawRow> next() override {
    while (input_.skip_space()) {
      const char letter = input_[0];
      if (letter != ',' && letter != (in_array_ ? ']' : '[')) return take_value();
      if (letter != ',') in_array_ = !in_array_;
      input_.skip(1);
    }
    RONDO_CHECK(!in_array_,
                "{}, line {}: the file ends inside its array, so it may be cut short. Download or "
                "save it again.",
                input_.name(), input_.line());
    return std::nullopt;
  }

 private:
  RawRow take_value() {
    Nesting nesting;
    std::size_t size = 0;
    do {
      nesting.add(input_[size++]);
    } while (input_.has(size) && !(nesting.is_closed() && ends_value(size)));
    RONDO_CHECK(nesting.is_closed(),
                "{}, line {}: not valid JSON: the value that starts here never ends. The file is "
                "cut short, or a bracket or a quote is missing.",
                input_.name(), input_.line());
    RawRow row{input_.line(), std::string(input_.peek(0).substr(0, size))};
    input_.skip(size);
    return row;
  }

  bool ends_value(std::size_t size) const {
    return input_[size - 1] == '}' || input_[size] == ',' || input_[size] == ']' ||
           input_[size] == '\n';
  }

  TextInput input_;
  bool in_array_ = false;
};

// It is JSONL if the first line is a whole object, or is a broken one before another.
bool has_row_on_each_line(TextInput& input) {
  if (!input.skip_space() || input[0] == '[') return false;
  Nesting nesting;
  std::size_t size = 0;
  char last = ' ';
  for (; input.has(size) && input[size] != '\n'; ++size) {
    if (last == '}' && nesting.is_closed() && (input[size] == '{' || input[size] == ','))
      return false;
    nesting.add(input[size]);
    if (input[size] != ' ' && input[size] != '\t') last = input[size];
  }
  if (nesting.is_closed()) return true;
  while (input.has(size) && input[size] == '\n') ++size;
  return !input.has(size) || (input[size] == '{' && last != '[' && last != ':');
}

}  // namespace

std::unique_ptr<RowReader> read_json_rows(TextInput input) {
  RONDO_CHECK(
      !input.skip_space() || std::string_view("`#/").find(input[0]) == std::string_view::npos,
      "{}, line {}: this is a Markdown fence or a comment, which JSON does not have. Remove it.",
      input.name(), input.line());
  if (has_row_on_each_line(input)) return std::make_unique<LineReader>(std::move(input));
  return std::make_unique<ValueReader>(std::move(input));
}

}  // namespace rondo
