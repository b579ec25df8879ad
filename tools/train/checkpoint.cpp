#include "rondo/tools/train/checkpoint.h"

#include <cfloat>
#include <charconv>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/checksum.h"
#include "rondo/core/disk.h"
#include "rondo/core/file.h"
#include "rondo/runtime/snapshot_files.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// Version 2 adds snapshots in pieces. A whole one is still written as 1, which older releases read.
constexpr int kFormatVersion = 2;
constexpr const char* kRecord = "checkpoint.json";
constexpr std::string_view kPrefix = "step-";

// The record's first line, in every version. It covers the bytes that follow it.
std::string checksum_line(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{}\",", Checksum().add(rest).hex());
}

std::map<std::int64_t, fs::path> list_with_suffix(const fs::path& run, std::string_view suffix) {
  std::map<std::int64_t, fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(run / kCheckpoints, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    std::int64_t step = 0;
    if (name.starts_with(kPrefix)) std::from_chars(&name[kPrefix.size()], &name[name.size()], step);
    if (step > 0 && name == fmt::format("{}{}{}", kPrefix, step, suffix)) found[step] = *entry;
  }
  return found;
}

// JSON has null for what is not finite.
std::optional<double> read_loss(const Json& object, const char* key) {
  if (!object.contains(key)) return std::nullopt;
  return object[key].is_null() ? NAN : object[key].get<double>();
}

}  // namespace

Json json_of(const Progress& progress) {
  const TrainResult& result = progress.result;
  Json json = {{"step", result.steps},
               {"skipped_steps", result.skipped_steps},
               {"failed_steps", progress.failed},
               {"failed_in_a_row", progress.failed_in_a_row},
               {"tokens", result.tokens},
               {"images", result.images},
               {"loss", result.loss}};
  for (const auto& [key, value] : {std::pair("eval_loss", progress.eval_loss),
                                   {"initial_eval_loss", result.initial_eval_loss},
                                   {"initial_eval_accuracy", result.initial_eval_accuracy}}) {
    if (value) json[key] = *value;
  }
  return json;
}

Progress progress_of(const Json& record) {
  const Json& json = record.at("progress");
  return {{.steps = json.at("step"),
           .skipped_steps = json.at("skipped_steps"),
           .tokens = json.at("tokens"),
           .loss = read_loss(json, "loss").value_or(NAN),
           .initial_eval_loss = read_loss(json, "initial_eval_loss"),
           .images = json.at("images"),
           .initial_eval_accuracy = read_loss(json, "initial_eval_accuracy")},
          json.at("failed_steps"),
          json.at("failed_in_a_row"),
          read_loss(json, "eval_loss")};
}

fs::path checkpoint_folder(const fs::path& run, std::int64_t step) {
  return run / kCheckpoints / fmt::format("{}{}", kPrefix, step);
}

std::map<std::int64_t, fs::path> list_checkpoints(const fs::path& run) {
  return list_with_suffix(run, "");
}

void remove_partial_checkpoints(const fs::path& run) {
  std::error_code ignored;
  for (const auto& [step, folder] : list_with_suffix(run, kPartialSuffix))
    fs::remove_all(folder, ignored);
}

void write_record(const fs::path& folder, const Json& record) {
  const Json& snapshot = record.at("snapshot");
  Json whole = {{"format_version", snapshot.contains(kShapes) ? kFormatVersion : 1}};
  whole.update(record);
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path name = entry.path().lexically_relative(folder);
    if (entry.is_directory()) {
      sync_folder(entry);
    } else if (!snapshot.at("checksums").contains(name.string())) {
      files[name] = checksum_of_file(entry);
    }
  }
  whole["files"] = files;
  const std::string rest =
      whole.dump(2, ' ', false, Json::error_handler_t::replace).substr(1) + '\n';
  write_file(folder / kRecord, checksum_line(rest) + rest);
}

Json read_record(const fs::path& folder) {
  const std::string file = folder / kRecord;
  Json record;
  try {
    const std::string text = read_file(file);
    const std::size_t line = checksum_line("").size();
    RONDO_CHECK(text.size() > line && text.starts_with(checksum_line(text.substr(line))),
                "{}: its checksum is wrong", file);
    record = parse_json(text, file);
  } catch (const InputError& error) {
    throw DamagedSnapshot(error.what());
  }
  RONDO_CHECK(record.at("format_version") <= kFormatVersion,
              "{} has format version {}, from a newer Rondo. Upgrade to read it.", file,
              record["format_version"].dump());
  return record;
}

void verify_model_files(const fs::path& folder, const Json& record) {
  try {
    for (const auto& [name, checksum] : record.at("files").items()) {
      RONDO_CHECK(checksum == checksum_of_file(folder / name), "{}: its checksum is wrong",
                  (folder / name).string());
    }
  } catch (const InputError& error) {
    throw DamagedSnapshot(error.what());
  }
}

std::optional<std::pair<std::int64_t, double>> find_best(const fs::path& run, Json eval_data) {
  std::optional<std::pair<std::int64_t, double>> best;
  const auto checkpoints = list_checkpoints(run);
  for (auto entry = checkpoints.rbegin(); entry != checkpoints.rend(); ++entry) {
    try {
      const Json record = read_record(entry->second);
      const Json own = record.at("identity").value("eval_data", eval_data);
      if (eval_data.is_null()) eval_data = own;
      const double loss = progress_of(record).eval_loss.value_or(NAN);
      if (own == eval_data && loss <= (best ? best->second : DBL_MAX)) best = {entry->first, loss};
    } catch (const DamagedSnapshot&) {
      // It is no candidate.
    }
  }
  return best;
}

}  // namespace rondo
