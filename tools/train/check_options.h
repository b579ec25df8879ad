#pragma once

#include "rondo/tools/data/data_source.h"
#include "rondo/tools/train/trainer.h"

// The checks that come before anything downloads.

namespace rondo {

/// Opening is left to the reader, since the file may be a pipe.
void check_exists(const char* flag, const std::filesystem::path& file);
/// It must be one of the two, and no more.
void check_exists(const DataSource& source);
void check_job_options(const JobOptions& options);
void check_pair_options(const JobOptions& options);
/// All but `out`. Files that are not named are not missed.
void check_train_options(const TrainOptions& options);

}  // namespace rondo
