#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/tools/data/json_text.h"
#include "rondo/tools/data/row_reader.h"

// CSV as in RFC 4180, and as spreadsheets and scripts depart from it. Only a header that names a
// shape's fields is taken as one, and that settles the separator and any title above it.

namespace rondo {
namespace {

using Cells = std::vector<std::string>;

constexpr int kHeaderLines = 30;
constexpr std::string_view kSeparators = ",;\t|";

bool is_blank(std::string_view cell) {
  return cell.find_first_not_of(" \t") == std::string_view::npos;
}

std::size_t count_filled(const Cells& cells) {
  return cells.size() - std::ranges::count_if(cells, is_blank);
}

// Roughly, for one line that may be a header or a title.
Cells split_line(std::string_view line, char separator) {
  Cells cells(1);
  bool is_quoted = false;
  for (const char letter : line) {
    if (letter == '"') {
      is_quoted = !is_quoted;
    } else if (letter == separator && !is_quoted) {
      cells.emplace_back();
    } else {
      cells.back() += letter;
    }
  }
  return cells;
}

FieldSet fields_of(const Cells& names, const Columns& columns) {
  FieldSet fields;
  for (const std::string& name : names) fields.insert(columns.meaning_of(name).field);
  fields.erase("");
  return fields;
}

struct Header {
  Cells names;
  char separator;
  /// From the input's position to the line after it.
  std::size_t bytes;
  /// Lines above it that are not blank.
  int titles;
};

std::optional<Header> find_header(TextInput& input, const Columns& columns, int lines, char usual) {
  Cells above;
  std::size_t offset = 0;
  while (std::ssize(above) < lines && input.has(offset)) {
    const std::string line(input.peek_line(offset));
    offset += line.size() + 1;
    if (line.find_first_not_of(" \t,;") == std::string::npos || line.starts_with("sep=")) continue;
    std::optional<Header> best;
    for (const char separator : usual + std::string(kSeparators)) {
      Cells names = split_line(line, separator);
      const FieldSet fields = fields_of(names, columns);
      // A cell that says "text" under another header is data, and that header is no title.
      const auto is_title = [&](const std::string& other) {
        return count_filled(split_line(other, separator)) < std::max<std::size_t>(names.size(), 2);
      };
      if (columns.shapes_of(fields).empty() ||
          (fields.size() == 1 && !std::ranges::all_of(above, is_title)))
        continue;
      if (!best || names.size() > best->names.size())
        best = {std::move(names), separator, offset, static_cast<int>(above.size())};
    }
    if (best) return best;
    above.push_back(line);
  }
  return std::nullopt;
}

class TableReader final : public RowReader {
 public:
  TableReader(TextInput input, const Columns& columns, Header header)
      : input_(std::move(input)), columns_(columns), header_(std::move(header)) {
    input_.skip(header_.bytes);
    const Cells& names = header_.names;
    for (const std::string& name : names) {
      RONDO_CHECK(columns.meaning_of(name).field.empty() || std::ranges::count(names, name) == 1,
                  "{}, line {}: two columns are named `{}`. Rename one.", input_.name(),
                  input_.line() - 1, name);
    }
    may_be_spaced_ = names.size() > 1 && std::all_of(names.begin() + 1, names.end(), starts_spaced);
    if (header_.titles > 0) {
      warnings.push_back(
          fmt::format("{}: the header is on line {}, and what is above it is not read",
                      input_.name(), input_.line() - 1));
    }
  }

  std::optional<RawRow> next() override {
    for (input_.skip_byte_order_mark(); input_.has(0); input_.skip_byte_order_mark()) {
      RawRow row{input_.line()};
      Cells cells = take_cells(row.problem);
      if (row.problem.empty() && (count_filled(cells) == 0 || is_header(cells))) continue;
      if (row.problem.empty()) row.problem = check_count(cells);
      if (row.problem.empty()) row.json = object_of(cells);
      const std::size_t width = header_.names.size();
      has_exact_rows_ |= cells.size() == width;
      if (row.problem.empty() && cells.size() > width && !is_blank(cells[width - 1]) &&
          wide_line_ == 0)
        wide_line_ = row.number;
      return row;
    }
    // Where all rows end in a separator, that is how the file was written.
    if (has_exact_rows_ && wide_line_ > 0) {
      warnings.push_back(fmt::format(
          "{}, line {}: the row has more cells than the header and other rows, and the last is "
          "empty. If one of its texts has the separator in it, its cells are read shifted: put "
          "that text in double quotes.",
          input_.name(), std::exchange(wide_line_, 0)));
    }
    return std::nullopt;
  }

 private:
  static bool starts_spaced(const std::string& cell) { return cell.starts_with(' '); }

  // Files that were joined have theirs again.
  bool is_header(const Cells& cells) const {
    const auto bare = [](std::string_view cell) {
      return cell.substr(std::min(cell.find_first_not_of(' '), cell.size()));
    };
    return std::ranges::equal(cells, header_.names, {}, bare, bare);
  }

  bool ends_cell(std::size_t at) {
    // With one column, nothing made its writer quote a comma.
    return !input_.has(at) || input_[at] == '\n' ||
           (input_[at] == header_.separator && header_.names.size() > 1);
  }

  // Reads the cell whose opening quote is at `at`, and moves `at` past it. If it is not closed
  // properly, `at` stays.
  std::optional<std::string> read_quoted(std::size_t& at) {
    std::string cell;
    for (std::size_t i = at + 1; input_.has(i); cell += input_[i++]) {
      if (input_[i] != '"') continue;
      if (input_.has(++i) && input_[i] == '"') continue;
      while (input_.has(i) && input_[i] == ' ') ++i;
      if (!ends_cell(i)) break;
      at = i;
      return cell;
    }
    return std::nullopt;
  }

  Cells take_cells(std::string& problem) {
    Cells cells;
    std::vector<std::size_t> spaced;
    bool is_spaced = true;
    std::size_t at = 0;
    do {
      const bool has_space = may_be_spaced_ && at > 0 && input_.has(at) && input_[at] == ' ';
      std::size_t quote = at + (has_space ? 1 : 0);
      if (input_.has(quote) && input_[quote] == '"') {
        if (std::optional<std::string> cell = read_quoted(quote)) {
          cells.push_back(std::move(*cell));
          at = quote;
          continue;
        }
        // Tab-separated files are often written with no quoting at all.
        if (header_.separator != '\t') {
          problem = fmt::format(
              "cell {} opens a quote that does not close at the cell's end. Put the whole cell in "
              "quotes, and double each quote inside it.",
              cells.size() + 1);
        }
      }
      is_spaced = is_spaced && (at == 0 || has_space || ends_cell(at));
      if (has_space) spaced.push_back(cells.size());
      std::string& cell = cells.emplace_back();
      while (!ends_cell(at)) cell += input_[at++];
    } while (input_.has(at) && input_[at++] != '\n');

    if (swallows_rows(input_.peek(0).substr(0, at))) {
      problem =
          "a quoted cell covers lines that each look like a whole row. If its quotes are part of "
          "the text, put those cells in quotes, and double the quotes inside them.";
    }
    input_.skip(at);
    // "a, b" has a space that is no part of the cell, if the header and every row so far do.
    may_be_spaced_ = may_be_spaced_ && is_spaced;
    for (const std::size_t i : spaced) cells[i].erase(0, may_be_spaced_ ? 1 : 0);
    return cells;
  }

  bool swallows_rows(std::string_view text) const {
    if (header_.separator != '\t' || header_.names.size() == 1) return false;
    int lines = 0;
    for (; !text.empty(); ++lines) {
      const std::string_view line = text.substr(0, text.find('\n'));
      if (std::ranges::count(line, '\t') + 1 != std::ssize(header_.names)) return false;
      text.remove_prefix(std::min(text.size(), line.size() + 1));
    }
    return lines > 1;
  }

  // Spreadsheets add empty cells at a row's end, and sometimes leave them out.
  std::string check_count(const Cells& cells) const {
    const Cells& names = header_.names;
    const std::size_t common = std::min(cells.size(), names.size());
    bool fits = std::all_of(cells.begin() + common, cells.end(), is_blank);
    if (common < names.size())
      fits =
          !columns_.shapes_of(fields_of({names.begin(), names.begin() + common}, columns_)).empty();
    if (fits) return {};
    return fmt::format(
        "the row has {}, and the header has {}. A cell with a line break or {} in it must be "
        "in double quotes.",
        count_of(std::ssize(cells), "cell"), names.size(),
        header_.separator == '\t' ? "a tab" : fmt::format("'{}'", header_.separator));
  }

  std::string object_of(const Cells& cells) const {
    std::string json = "{";
    for (std::size_t i = 0; i < header_.names.size(); ++i) {
      const std::string& name = header_.names[i];
      const bool is_empty = i >= cells.size() || cells[i].empty();
      if (is_blank(name) && (is_empty || i == 0)) continue;  // such as pandas' index
      if (json.size() > 1) json += ',';
      append_json_string(json, is_blank(name) ? fmt::format("column {}", i + 1) : name);
      json += ':';
      if (is_empty) {
        json += "null";
      } else {
        append_json_string(json, cells[i]);
      }
    }
    return json + '}';
  }

  TextInput input_;
  const Columns& columns_;
  Header header_;
  bool may_be_spaced_ = false;
  bool has_exact_rows_ = false;
  std::int64_t wide_line_ = 0;
};

}  // namespace

bool has_table_header(TextInput& input, const Columns& columns, int lines, std::size_t cells) {
  const std::optional<Header> header = find_header(input, columns, lines, ',');
  // A sentence can have "text" between two commas, but hardly between tabs.
  return header && header->names.size() >= cells &&
         (header->separator == '\t' ||
          fields_of(header->names, columns).size() >= std::min<std::size_t>(cells, 2));
}

std::unique_ptr<RowReader> read_table_rows(TextInput input, const Columns& columns, char usual) {
  std::optional<Header> header = find_header(input, columns, kHeaderLines, usual);
  if (header) return std::make_unique<TableReader>(std::move(input), columns, std::move(*header));
  input.skip_space();
  const bool has_pairs = find_header(input, Columns({}, RowUse::pairs), 1, usual).has_value();
  RONDO_CHECK(!has_pairs, "{} has `chosen` and `rejected`. Such pairs are for `train --loss dpo`.",
              input.name());
  fail("{}: found no header with columns to train on; the first line is '{:.200}'. {}.",
       input.name(), input.peek_line(), kExpectedFields);
}

}  // namespace rondo
