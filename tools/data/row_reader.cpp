#include "rondo/tools/data/row_reader.h"

#include <algorithm>
#include <cctype>

#include "rondo/core/check.h"
#include "rondo/core/file.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr std::size_t kSniffedBytes = 4096;

constexpr std::pair<std::string_view, DataFormat> kExtensions[] = {
    {".jsonl", DataFormat::json},        {".ndjson", DataFormat::json},
    {".json", DataFormat::json},         {".csv", DataFormat::csv},
    {".tsv", DataFormat::tsv},           {".txt", DataFormat::text},
    {".text", DataFormat::text},         {".md", DataFormat::text},
    {".parquet", DataFormat::automatic}, {".arrow", DataFormat::automatic}};

std::optional<DataFormat> format_by_name(const fs::path& file) {
  std::string name = file.filename();
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  for (const auto& [extension, format] : kExtensions) {
    if (name.ends_with(extension)) return format;
  }
  return std::nullopt;
}

bool is_columnar(const fs::path& file) {
  std::error_code error;
  if (!fs::is_regular_file(file, error)) return false;
  std::string start(8, '\0');
  start.resize(File::open(file).read_some(start.data(), start.size()));
  return start.starts_with("PAR1\x15") || start.starts_with("ARROW1\0"sv) ||
         start.starts_with("\xFF\xFF\xFF\xFF");
}

// Prose may start with a bracket too, but not with `{"` or `[{"`.
bool starts_like_json(TextInput& input) {
  std::string start;
  for (const char letter : input.peek(kSniffedBytes).substr(0, kSniffedBytes)) {
    if (" \t\n\xEF\xBB\xBF"sv.find(letter) == std::string_view::npos) start += letter;
  }
  return start.empty() || start.starts_with("{\"") || start.starts_with("[{\"");
}

DataFormat guess_format(TextInput& input, const fs::path& file, const Columns& columns) {
  if (starts_like_json(input)) return DataFormat::json;
  const DataFormat named = format_by_name(file).value_or(DataFormat::automatic);
  // Spreadsheets save tables as .txt too.
  if (named == DataFormat::text && has_table_header(input, columns, 1, 2)) return DataFormat::tsv;
  if (named != DataFormat::automatic) return named;
  RONDO_CHECK(has_table_header(input, columns, 1, 1),
              "{}: neither its name nor its first line, '{:.60}', shows its format. Give "
              "--data-format text, csv, tsv or json.",
              input.name(), input.peek_line());
  return DataFormat::csv;
}

}  // namespace

bool is_named_as_data(const fs::path& file) { return format_by_name(file).has_value(); }

std::unique_ptr<RowReader> open_rows(const fs::path& file, const ReadOptions& options,
                                     const Columns& columns) {
  if (is_columnar(file)) return read_parquet_rows(file, columns);
  TextInput input(file, options.encoding);
  const DataFormat format = options.data_format != DataFormat::automatic
                                ? options.data_format
                                : guess_format(input, file, columns);
  if (format == DataFormat::json) return read_json_rows(std::move(input));
  if (format == DataFormat::text) return read_text_rows(std::move(input), options.document);
  return read_table_rows(std::move(input), columns, format == DataFormat::tsv ? '\t' : ',');
}

}  // namespace rondo
