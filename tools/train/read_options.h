#pragma once

#include <ctime>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

// How data is read and turned into tokens. docs/data.md describes each option, under its flag.

namespace rondo {

/// Parquet, Arrow and gzip are always known by their first bytes.
enum class DataFormat { automatic, json, csv, tsv, text };

/// What makes one document in a plain text file.
enum class Document { paragraph, line, file };

/// A file, a folder or a glob.
struct WeightedData {
  std::filesystem::path path;
  /// How many times an epoch passes over it. It need not be whole.
  double weight = 1;
};

struct ReadOptions {
  DataFormat data_format = DataFormat::automatic;
  /// As iconv names it, for text that is not Unicode.
  std::string encoding = {};
  Document document = Document::paragraph;
  /// For a field such as "question", the column that holds it.
  std::map<std::string, std::string> columns = {};
  bool skip_bad_rows = false;
  /// A Jinja file, in place of the model's template. The saved model has it too.
  std::filesystem::path chat_template = {};
  /// The template's own variables. A value is JSON, or else a string.
  std::map<std::string, std::string> template_args = {};
  /// For a template that writes today's date. By default, when the job starts.
  std::optional<std::time_t> template_time = {};
  bool split_turns = false;
  /// The folder where tokenised data is kept.
  std::filesystem::path data_cache = {};
  bool use_data_cache = true;
};

}  // namespace rondo
