#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rondo/core/log.h"
#include "rondo/models/batch.h"
#include "rondo/tools/train/rows.h"
#include "rondo/tools/train/train_on.h"

namespace rondo {

struct DataOptions {
  /// Has the tokenizer and the chat template, which are read only if a row needs them.
  std::filesystem::path model_dir;
  std::int64_t vocab_size = 0;
  /// Longer rows are cut.
  std::int64_t max_length = 0;
  TrainOn train_on = TrainOn::assistant;
  /// The time for a template that writes today's date.
  std::time_t now = 0;
  /// Called every few megabytes. It throws to end the reading.
  std::function<void()> on_progress = {};
};

/// A file, or rows in memory, or neither.
struct DataSource {
  /// Messages give rows in memory this name.
  const char* flag = "";
  std::filesystem::path file;
  Rows rows;

  bool empty() const { return file.empty() && rows.empty(); }
  std::string name() const {
    return rows.empty() ? file.string() : std::string(flag) + " in memory";
  }
};

struct DataSummary {
  std::int64_t rows = 0;
  /// After cutting, like `label_tokens`.
  std::int64_t tokens = 0;
  std::int64_t label_tokens = 0;
  std::int64_t rows_cut = 0;
  std::int64_t rows_without_labels = 0;
  /// The tokens of the longest row, after cutting.
  std::int64_t longest = 0;
};

/// Tokenised rows in file order, each of at least one token.
class Dataset {
 public:
  /// Rows of one length, with uniformly random tokens that are all labels.
  static Dataset random(std::int64_t rows, std::int64_t length, std::int64_t vocab_size,
                        std::uint64_t seed);

  std::int64_t size() const { return summary_.rows; }

  Row operator[](std::int64_t index) const {
    const std::size_t begin = offsets_[index];
    const std::size_t count = offsets_[index + 1] - begin;
    return {std::span(input_ids_).subspan(begin, count), std::span(labels_).subspan(begin, count)};
  }

  const DataSummary& summary() const { return summary_; }

  /// The token with which the chat template ends an answer. Set if the data had conversations.
  std::optional<std::int32_t> end_of_turn_id() const { return end_of_turn_id_; }

 private:
  friend class DatasetReader;

  std::vector<std::int32_t> input_ids_;
  std::vector<std::int32_t> labels_;
  std::vector<std::size_t> offsets_ = {0};
  DataSummary summary_;
  std::optional<std::int32_t> end_of_turn_id_;
};

/// Reads JSONL whose rows have `messages`, `text` or `input_ids`. `file` may be a pipe. The first
/// bad line is an InputError. Rows with no label tokens are kept and warned of, even if all are so.
Dataset read_dataset(const std::filesystem::path& file, const DataOptions& options, const Log& log);
Dataset read_dataset(const DataSource& source, const DataOptions& options, const Log& log);

}  // namespace rondo
