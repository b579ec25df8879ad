#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "rondo/tools/data/data_files.h"
#include "rondo/tools/train/read_options.h"
#include "rondo/tools/train/rows.h"
#include "rondo/tools/train/train_on.h"

namespace rondo {

struct DataOptions {
  /// Has the tokenizer and the chat template, which are read only if a row needs them.
  std::filesystem::path model_dir;
  std::int64_t vocab_size = 0;
  /// A longer document is split, and any other row is cut.
  std::int64_t max_length = 0;
  TrainOn train_on = TrainOn::assistant;
  ReadOptions read = {};
  /// Called every few megabytes. It throws to end the reading.
  std::function<void()> on_progress = {};
  /// Rows have `chosen` and `rejected`; see models/pairs.h. Each sequence is cut by itself.
  bool has_pairs = false;
};

/// A path, or rows in memory, or neither; and perhaps further paths.
struct DataSource {
  /// Messages give rows in memory this name.
  std::string flag = "--data";
  std::filesystem::path file;
  Rows rows;
  double weight = 1;
  std::vector<WeightedData> more;
  WantedSplit split = WantedSplit::train;

  bool empty() const { return file.empty() && rows.empty(); }
  /// Of the first part.
  std::string name() const { return rows.empty() ? file.string() : flag + " in memory"; }
};

}  // namespace rondo
