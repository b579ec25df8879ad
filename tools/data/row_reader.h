#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rondo/tools/data/fields.h"
#include "rondo/tools/data/text_input.h"
#include "rondo/tools/train/read_options.h"

// Every format is read as JSON objects, so that all that follows is the same for each.

namespace rondo {

struct RawRow {
  /// The line on which it starts, or its place among the rows. From 1.
  std::int64_t number = 0;
  /// Not yet parsed, since threads can share that work.
  std::string json;
  /// Why it is a bad row, if the reader can tell.
  std::string problem = {};
};

class RowReader {
 public:
  virtual ~RowReader() = default;

  /// Empty at the end. A fault after which no row can be trusted is an InputError.
  virtual std::optional<RawRow> next() = 0;
  /// What RawRow::number counts.
  virtual const char* unit() const { return "line"; }

  /// About the file as a whole, with its name.
  std::vector<std::string> warnings;
};

/// Chooses the reader by the file's first bytes and its name. `columns` must outlive it.
std::unique_ptr<RowReader> open_rows(const std::filesystem::path& file, const ReadOptions& options,
                                     const Columns& columns);

/// Whether a file's extension is that of a format, gzipped or not.
bool is_named_as_data(const std::filesystem::path& file);

/// JSONL, arrays of objects, or objects over several lines each.
std::unique_ptr<RowReader> read_json_rows(TextInput input);

/// Whether one of the first `lines` is a header of at least `cells` that makes a shape.
bool has_table_header(TextInput& input, const Columns& columns, int lines, std::size_t cells);
/// CSV with any of the usual separators. A header of one cell is taken to have `usual`.
std::unique_ptr<RowReader> read_table_rows(TextInput input, const Columns& columns, char usual);

std::unique_ptr<RowReader> read_text_rows(TextInput input, Document document);

/// Parquet, or Arrow's own formats.
std::unique_ptr<RowReader> read_parquet_rows(const std::filesystem::path& file,
                                             const Columns& columns);

}  // namespace rondo
