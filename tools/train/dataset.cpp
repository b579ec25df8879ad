#include "rondo/tools/train/dataset.h"

#include <algorithm>
#include <exception>
#include <map>
#include <string>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/parallel.h"
#include "rondo/core/random.h"
#include "rondo/tools/train/jsonl_reader.h"
#include "rondo/tools/train/row_encoder.h"

namespace rondo {
namespace {

constexpr std::int64_t kLinesPerTask = 16;
constexpr std::size_t kBytesOfRowsAtOnce = std::size_t{4} << 20;
// A file whose rows all have different fields should not bury the terminal.
constexpr std::size_t kMaxKindsOfWarning = 12;

/// The rows that one warning is about.
struct Tally {
  std::int64_t rows = 0;
  std::int64_t first_line = 0;

  void add(std::int64_t line) {
    if (rows++ == 0) first_line = line;
  }
};

bool has_labels(std::span<const std::int32_t> labels) {
  return std::any_of(labels.begin() + 1, labels.end(), [](auto id) { return id != kIgnoredLabel; });
}

}  // namespace

class DatasetReader {
 public:
  DatasetReader(const DataSource& source, const DataOptions& options)
      : source_(source),
        name_(source.name()),
        unit_(source.rows.empty() ? "line" : "row"),
        max_length_(options.max_length),
        on_progress_(options.on_progress),
        encoder_(options) {}

  Dataset read(const Log& log) {
    source_.rows.empty() ? add_file() : add_rows_in_memory();
    RONDO_CHECK(data_.size() > 0,
                "{}: the file is empty. Expected one JSON object on each line, with `messages`, "
                "`text` or `input_ids`.",
                name_);
    data_.summary_.rows_cut = cut_.rows;
    data_.summary_.rows_without_labels = labels_cut_off_.rows + never_labelled_.rows;
    if (log.warning) warn(log);
    return std::move(data_);
  }

 private:
  void add_file() {
    JsonlReader reader(source_.file);
    for (auto lines = reader.next_batch(); !lines.empty(); lines = reader.next_batch()) {
      add_batch(lines);
    }
  }

  void add_rows_in_memory() {
    const std::span<const std::string> rows = source_.rows.json();
    for (std::int64_t next = 0; next < std::ssize(rows);) {
      std::vector<JsonlReader::Line> lines;
      for (std::size_t bytes = 0; next < std::ssize(rows) && bytes < kBytesOfRowsAtOnce; ++next) {
        lines.push_back({next + 1, rows[next]});
        bytes += rows[next].size();
      }
      add_batch(lines);
    }
  }

  void add_batch(const std::vector<JsonlReader::Line>& lines) {
    if (on_progress_) on_progress_();
    std::vector<EncodedRow> rows(lines.size());
    // Kept, not thrown, so that the first bad line is reported whichever thread gets there first.
    std::vector<std::exception_ptr> errors(lines.size());
    parallel_for(std::ssize(lines), kLinesPerTask, [&](std::int64_t begin, std::int64_t end) {
      std::int64_t i = begin;
      try {
        for (; i < end; ++i) {
          const std::string origin = fmt::format("{}, {} {}", name_, unit_, lines[i].number);
          rows[i] = encoder_.encode(lines[i].text, origin);
        }
      } catch (const InputError&) {
        errors[i] = std::current_exception();
      }
    });
    for (std::size_t i = 0; i < lines.size(); ++i) {
      if (errors[i]) std::rethrow_exception(errors[i]);
      add_row(rows[i], lines[i].number);
    }
  }

  void add_row(const EncodedRow& row, std::int64_t line) {
    const std::int64_t length = std::min<std::int64_t>(std::ssize(row.input_ids), max_length_);
    const auto labels = std::span(row.labels).first(length);
    data_.input_ids_.insert(data_.input_ids_.end(), row.input_ids.begin(),
                            row.input_ids.begin() + length);
    data_.labels_.insert(data_.labels_.end(), labels.begin(), labels.end());
    data_.offsets_.push_back(data_.input_ids_.size());
    if (!data_.end_of_turn_id_) data_.end_of_turn_id_ = row.end_of_turn_id;

    DataSummary& summary = data_.summary_;
    ++summary.rows;
    summary.tokens += length;
    summary.label_tokens +=
        length - 1 - std::count(labels.begin() + 1, labels.end(), kIgnoredLabel);
    summary.longest = std::max(summary.longest, length);

    longest_uncut_ = std::max(longest_uncut_, row.input_ids.size());
    if (length < std::ssize(row.input_ids)) cut_.add(line);
    if (!has_labels(labels)) (has_labels(row.labels) ? labels_cut_off_ : never_labelled_).add(line);
    for (const std::string& warning : row.warnings) {
      if (others_.size() < kMaxKindsOfWarning || others_.contains(warning)) {
        others_[warning].add(line);
      }
    }
  }

  void warn(const Log& log) const {
    const auto report = [&](const Tally& tally, std::string_view what) {
      if (tally.rows == 0) return;
      log.warning(fmt::format("{}: {} of {} rows {} (first at {} {})", name_, tally.rows,
                              data_.size(), what, unit_, tally.first_line));
    };
    for (const auto& [what, tally] : others_) report(tally, what);
    report(cut_, fmt::format("cut at --max-length {}; the longest has {} tokens", max_length_,
                             longest_uncut_));
    report(labels_cut_off_,
           fmt::format("left with no label tokens by --max-length {}; raise it to train on them",
                       max_length_));
    report(never_labelled_,
           "with no label tokens: no assistant message, only -100 in `labels`, or a single token");
  }

  const DataSource& source_;
  std::string name_;
  const char* unit_;
  std::int64_t max_length_;
  std::function<void()> on_progress_;
  RowEncoder encoder_;
  Dataset data_;
  std::size_t longest_uncut_ = 0;
  Tally cut_;
  Tally labels_cut_off_;
  Tally never_labelled_;
  std::map<std::string, Tally> others_;
};

Dataset Dataset::random(std::int64_t rows, std::int64_t length, std::int64_t vocab_size,
                        std::uint64_t seed) {
  const RandomKey key = RandomKey(seed).child("tokens");
  Dataset data;
  data.input_ids_.resize(rows * length);
  for (std::int64_t i = 0; i < rows * length; ++i)
    data.input_ids_[i] = static_cast<std::int32_t>(key.bits(i) % vocab_size);
  data.labels_ = data.input_ids_;
  for (std::int64_t row = 1; row <= rows; ++row) data.offsets_.push_back(row * length);
  data.summary_ = {.rows = rows,
                   .tokens = rows * length,
                   .label_tokens = rows * (length - 1),
                   .longest = length};
  return data;
}

Dataset read_dataset(const std::filesystem::path& file, const DataOptions& options,
                     const Log& log) {
  return read_dataset(DataSource{.file = file}, options, log);
}

Dataset read_dataset(const DataSource& source, const DataOptions& options, const Log& log) {
  RONDO_CHECK(options.max_length > 0, "--max-length must be at least 1, not {}",
              options.max_length);
  return DatasetReader(source, options).read(log);
}

}  // namespace rondo
