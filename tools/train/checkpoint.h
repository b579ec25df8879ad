#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>

#include "rondo/core/json.h"
#include "rondo/tools/train/trainer.h"

// A checkpoint on the disk: a snapshot, the model's other files, and a record of the run.
// docs/runs.md has the format.

namespace rondo {

constexpr const char* kCheckpoints = "checkpoints";

/// How far a run has come.
struct Progress {
  /// Its counts, the last loss, and the evaluation before the first step.
  TrainResult result;
  /// Steps that were skipped for another cause than a loss scale too high.
  std::int64_t failed = 0;
  int failed_in_a_row = 0;
  /// Set if the last step has been evaluated.
  std::optional<double> eval_loss;
};
Json json_of(const Progress& progress);
Progress progress_of(const Json& record);

std::filesystem::path checkpoint_folder(const std::filesystem::path& run, std::int64_t step);
/// By step. Nothing inside them is read.
std::map<std::int64_t, std::filesystem::path> list_checkpoints(const std::filesystem::path& run);
/// Removes what saves that were killed have left.
void remove_partial_checkpoints(const std::filesystem::path& run);

/// The last file to write. It adds the version, and the checksums of all but the snapshot.
void write_record(const std::filesystem::path& folder, const Json& record);
/// Throws DamagedSnapshot unless the record is as it was written.
Json read_record(const std::filesystem::path& folder);
/// Likewise for the files that are neither the record nor the snapshot.
void verify_model_files(const std::filesystem::path& folder, const Json& record);

/// Of those whose record can be read, the step and the loss of the best that was evaluated on
/// the data with that checksum, which by default is the newest checkpoint's.
std::optional<std::pair<std::int64_t, double>> find_best(const std::filesystem::path& run,
                                                         Json eval_data = {});

}  // namespace rondo
