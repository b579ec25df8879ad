#include "rondo/tools/data/read_dataset.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <map>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/core/parallel.h"
#include "rondo/core/say.h"
#include "rondo/models/packing.h"
#include "rondo/tools/data/row_encoder.h"
#include "rondo/tools/data/row_reader.h"
#include "rondo/tools/data/token_cache.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kBytesOfRowsAtOnce = std::size_t{4} << 20;
constexpr std::int64_t kBytesPerTask = 1 << 14;
// A file whose rows all have different faults should not bury the terminal.
constexpr std::size_t kMaxKindsOfWarning = 12;
constexpr std::int64_t kBadRowsShown = 5;
constexpr std::chrono::seconds kReportInterval{30};

class MemoryReader final : public RowReader {
 public:
  explicit MemoryReader(std::span<const std::string> rows) : rows_(rows) {}

  std::optional<RawRow> next() override {
    if (taken_ == std::ssize(rows_)) return std::nullopt;
    ++taken_;
    return RawRow{taken_, rows_[taken_ - 1]};
  }
  const char* unit() const override { return "row"; }

 private:
  std::span<const std::string> rows_;
  std::int64_t taken_ = 0;
};

struct Place {
  const std::string* file = nullptr;
  const char* unit = "";
  std::int64_t number = 0;

  std::string text() const { return fmt::format("{}, {} {}", *file, unit, number); }
};

/// The rows that one warning is about.
struct Tally {
  std::int64_t rows = 0;
  Place first;

  void add(const Place& place) {
    if (rows++ == 0) first = place;
  }
};

// Tokenises one part of the data. The store's notes are JSON, with what a later run that finds it
// in the cache must know: its `warnings`, `renamed` fields and `end_of_turn_id`.
class Tokenising {
 public:
  Tokenising(std::string name, const DataOptions& options, const RowEncoder& encoder,
             const CacheEntry& cache, const Log& log)
      : name_(std::move(name)),
        options_(options),
        encoder_(encoder),
        log_(log),
        writer_(cache.folder, cache.name) {}

  void add_rows(RowReader& reader, const std::string& origin) {
    const std::string& file = *files_.insert(origin).first;
    try {
      while (std::optional<RawRow> row = reader.next()) {
        waiting_bytes_ += row->json.size() + sizeof *row;
        waiting_.push_back({{&file, reader.unit(), row->number}, std::move(*row)});
        if (waiting_bytes_ >= kBytesOfRowsAtOnce) encode_waiting();
      }
    } catch (const InputError&) {
      encode_waiting();  // a fault in an earlier row comes first
      throw;
    }
    for (const std::string& warning : reader.warnings) {
      if (warnings_.size() < kMaxKindsOfWarning) warnings_.push_back(warning);
    }
  }

  std::shared_ptr<const TokenStore> finish() {
    encode_waiting();
    RONDO_CHECK(writer_.size() > 0 || bad_.rows == 0, "{}: no row can be used. The first fault: {}",
                name_, first_fault_);
    RONDO_CHECK(rows_ > 0, "{}: the file is empty, or has only a header. Give one with rows.",
                name_);
    gather_warnings();
    RONDO_CHECK(writer_.size() > 0, "{}. None is left to train on.", warnings_.back());
    Json notes = {{"warnings", warnings_}, {"renamed", renamed_}};
    if (end_of_turn_id_) notes["end_of_turn_id"] = *end_of_turn_id_;
    return writer_.finish(notes.dump(-1, ' ', false, Json::error_handler_t::replace), log_);
  }

 private:
  struct Waiting {
    Place place;
    RawRow raw;
    EncodedRow encoded = {};
    // Kept, not thrown, so that the first bad row is reported whichever thread gets there first.
    std::exception_ptr error = {};
  };

  void encode_waiting() {
    std::vector<Waiting> rows = std::exchange(waiting_, {});
    const auto bytes = static_cast<std::int64_t>(std::exchange(waiting_bytes_, 0));
    if (rows.empty()) return;
    if (options_.on_progress) options_.on_progress();
    const std::int64_t grain = 1 + kBytesPerTask * std::ssize(rows) / bytes;
    parallel_for(std::ssize(rows), grain, [&](std::int64_t begin, std::int64_t end) {
      for (Waiting& row : std::span(rows).subspan(begin, end - begin)) {
        try {
          RONDO_CHECK(row.raw.problem.empty(), "{}: {}", row.place.text(), row.raw.problem);
          row.encoded = encoder_.encode(row.raw.json, row.place.text());
        } catch (const InputError&) {
          row.error = std::current_exception();
          if (!options_.read.skip_bad_rows) return;
        }
      }
    });
    for (const Waiting& row : rows) {
      ++rows_;
      row.error ? add_bad_row(row) : add_row(row.encoded, row.place);
    }
    if (Clock::now() - last_report_ < kReportInterval) return;
    last_report_ = Clock::now();
    say(log_.info, "tokenising {}: {} so far", name_, count_of(rows_, "row"));
  }

  void add_bad_row(const Waiting& row) {
    try {
      std::rethrow_exception(row.error);
    } catch (const UnusableModel&) {
      throw;
    } catch (const InputError& error) {
      const std::string_view cause = error.what();
      RONDO_CHECK(options_.read.skip_bad_rows, "{}{} --skip-bad-rows leaves such rows out.", cause,
                  cause.ends_with('.') || cause.ends_with('?') ? "" : ".");
      if (bad_.rows == 0) first_fault_ = cause;
      if (bad_.rows < kBadRowsShown) warnings_.push_back(fmt::format("skipped {}", cause));
      bad_.add(row.place);
    }
  }

  void add_row(const EncodedRow& row, const Place& place) {
    if (!end_of_turn_id_) end_of_turn_id_ = row.end_of_turn_id;
    for (const std::string_view field : row.renamed) renamed_.emplace(field);
    for (const std::string& warning : row.warnings) {
      const bool loses_row = row.sequences.empty() && warning.starts_with("passed over");
      if (loses_row || others_.size() < kMaxKindsOfWarning || others_.contains(warning))
        others_[warning].add(place);
    }
    if (options_.has_pairs && !row.sequences.empty()) return add_pair(row.sequences, place);
    for (const Sequence& sequence : row.sequences) {
      if (row.is_document && std::ssize(sequence.input_ids) > options_.max_length) {
        add_pieces(sequence);
        split_.add(place);
      } else {
        add_cut(sequence, /*continues=*/&sequence != row.sequences.data(), place);
      }
    }
  }

  // Each piece starts with the last token of the one before, so every token is predicted once.
  void add_pieces(const Sequence& document) {
    const std::span<const std::int32_t> ids = document.input_ids;
    for (std::int64_t first = 0; first + 1 < std::ssize(ids); first += options_.max_length - 1) {
      const auto piece = ids.subspan(first, std::min(options_.max_length, std::ssize(ids) - first));
      writer_.add({piece, piece}, /*continues=*/first > 0);
    }
  }

  // With an answer cut off whole, there is nothing to compare.
  void add_pair(const std::vector<Sequence>& halves, const Place& place) {
    Sequence pair;
    bool is_cut = false;
    for (const Sequence& half : halves) {
      const std::int64_t length = std::min(std::ssize(half.input_ids), options_.max_length);
      const Row kept{std::span(half.input_ids).first(length), std::span(half.labels).first(length)};
      longest_uncut_ = std::max(longest_uncut_, half.input_ids.size());
      is_cut |= length < std::ssize(half.input_ids);
      if (count_labels(kept) == 0)
        return others_[fmt::format("passed over, as an answer has no token within --max-length {}",
                                   options_.max_length)]
            .add(place);
      pair.labels.push_back(pair.labels.empty() ? kIgnoredLabel : kSecondSequence);
      pair.labels.insert(pair.labels.end(), kept.labels.begin() + 1, kept.labels.end());
      pair.input_ids.insert(pair.input_ids.end(), kept.input_ids.begin(), kept.input_ids.end());
    }
    writer_.add({pair.input_ids, pair.labels}, /*continues=*/false, is_cut);
    if (is_cut) cut_.add(place);
  }

  void add_cut(const Sequence& sequence, bool continues, const Place& place) {
    const Row whole{sequence.input_ids, sequence.labels};
    const std::int64_t length = std::min(std::ssize(whole.input_ids), options_.max_length);
    const bool is_cut = length < std::ssize(whole.input_ids);
    const StoredRow& stored =
        writer_.add({whole.input_ids.first(length), whole.labels.first(length)}, continues, is_cut);
    longest_uncut_ = std::max(longest_uncut_, whole.input_ids.size());
    if (is_cut) cut_.add(place);
    if (stored.label_tokens == 0)
      (count_labels(whole) > 0 ? labels_cut_off_ : never_labelled_).add(place);
  }

  void gather_warnings() {
    const auto report = [&](const Tally& tally, std::int64_t all, std::string_view what) {
      if (tally.rows == 0) return;
      const Place& first = tally.first;
      warnings_.push_back(fmt::format(
          "{}: {} of {} rows {} (first at {})", name_, tally.rows, all, what,
          *first.file == name_ ? fmt::format("{} {}", first.unit, first.number) : first.text()));
    };
    const std::int64_t limit = options_.max_length;
    report(bad_, rows_, "skipped as bad");
    for (const bool loses_rows : {false, true}) {
      for (const auto& [what, tally] : others_) {
        if (what.starts_with("passed over") == loses_rows) report(tally, rows_, what);
      }
    }
    report(split_, rows_, fmt::format("split into pieces of --max-length {}", limit));
    report(cut_, writer_.size(),
           fmt::format("cut at --max-length {}; the longest has {} tokens", limit, longest_uncut_));
    report(labels_cut_off_, writer_.size(),
           fmt::format("left with no label tokens by --max-length {}; raise it to train on them",
                       limit));
    report(never_labelled_, writer_.size(),
           "with no label tokens: no assistant message, only -100 in `labels`, or a single token");
  }

  std::string name_;
  const DataOptions& options_;
  const RowEncoder& encoder_;
  const Log& log_;
  TokenWriter writer_;
  std::set<std::string> files_;
  std::vector<Waiting> waiting_;
  std::size_t waiting_bytes_ = 0;
  Clock::time_point last_report_ = Clock::now();

  std::int64_t rows_ = 0;
  std::optional<std::int32_t> end_of_turn_id_;
  std::set<std::string> renamed_;
  std::vector<std::string> warnings_;
  std::string first_fault_;
  std::size_t longest_uncut_ = 0;
  Tally bad_;
  Tally split_;
  Tally cut_;
  Tally labels_cut_off_;
  Tally never_labelled_;
  std::map<std::string, Tally> others_;
};

class DatasetReader {
 public:
  DatasetReader(const DataSource& source, const DataOptions& options, const Log& log)
      : source_(source),
        options_(options),
        log_(log),
        columns_(options.read.columns, options.has_pairs ? RowUse::pairs : RowUse::training),
        encoder_(options, columns_) {}

  Dataset read() {
    add_part(source_.name(), source_.rows.empty() ? read_path(source_.file) : read_rows_in_memory(),
             source_.weight);
    for (const WeightedData& more : source_.more)
      add_part(more.path.string(), read_path(more.path), more.weight);
    // Data to evaluate on may well be of another shape.
    for (const auto& [field, column] : options_.read.columns) {
      RONDO_CHECK(renamed_.contains(field) || source_.flag != "--data",
                  "{}: no row has the column `{}`. Check --column {}={}.", source_.name(), column,
                  field, column);
    }
    return {std::move(parts_), end_of_turn_id_};
  }

 private:
  std::shared_ptr<const TokenStore> read_rows_in_memory() {
    Tokenising tokenising(source_.name(), options_, encoder_, {}, log_);
    MemoryReader reader(source_.rows.json());
    tokenising.add_rows(reader, source_.name());
    return tokenising.finish();
  }

  std::shared_ptr<const TokenStore> read_path(const fs::path& path) {
    const std::vector<fs::path> files = find_data_files(path, source_.split, log_);
    const CacheEntry cache = cache_entry_of(files, options_);
    tend_cache(cache);
    if (!cache.name.empty()) {
      if (auto store = TokenStore::open(cache.folder / cache.name)) {
        say(log_.info, "the tokens of {} are from the cache in {}", path.string(),
            cache.folder.string());
        return store;
      }
    }
    Tokenising tokenising(path.string(), options_, encoder_, cache, log_);
    for (const fs::path& file : files)
      tokenising.add_rows(*open_rows(file, options_.read, columns_), file.string());
    return tokenising.finish();
  }

  void add_part(std::string name, std::shared_ptr<const TokenStore> store, double weight) {
    const Json notes = Json::parse(store->notes());
    for (const Json& warning : notes.at("warnings"))
      say(log_.warning, "{}", warning.get_ref<const std::string&>());
    for (const Json& field : notes.at("renamed")) renamed_.insert(field.get<std::string>());
    if (!end_of_turn_id_ && notes.contains("end_of_turn_id"))
      end_of_turn_id_ = notes["end_of_turn_id"].get<std::int32_t>();
    parts_.push_back({std::move(name), std::move(store), weight});
  }

  const DataSource& source_;
  const DataOptions& options_;
  const Log& log_;
  Columns columns_;
  RowEncoder encoder_;
  std::vector<Dataset::Part> parts_;
  std::set<std::string> renamed_;
  std::optional<std::int32_t> end_of_turn_id_;
};

}  // namespace

Dataset read_dataset(const DataSource& source, const DataOptions& options, const Log& log) {
  RONDO_CHECK(options.max_length >= 2, "--max-length must be at least 2");
  RONDO_CHECK(!options.read.split_turns || options.train_on != TrainOn::all,
              "--split-turns trains on answers alone, so it does not go with --train-on all");
  return DatasetReader(source, options, log).read();
}

Dataset read_dataset(const fs::path& file, const DataOptions& options, const Log& log) {
  return read_dataset(DataSource{.file = file}, options, log);
}

}  // namespace rondo
