#pragma once

#include <optional>

#include "rondo/models/decoder.h"
#include "rondo/tools/data/data_source.h"
#include "rondo/tools/data/dataset.h"
#include "rondo/tools/train/stop.h"

// From a job's options to its data sets, with their summary.

namespace rondo {

DataSource data_of(const JobOptions& job);
/// For `rondo eval`: each row once, and of a folder the test split.
DataSource test_data_of(const JobOptions& job);
DataSource eval_data_of(const TrainOptions& options);
bool has_eval_data(const TrainOptions& options);

struct DataContext {
  const std::filesystem::path& model_folder;
  const DecoderConfig& config;
  const JobOptions& job;
  const Log& log;
  Stop& stop;
};

struct TrainingData {
  Dataset train;
  std::optional<Dataset> eval;
};

/// Both throw if a set has no label token. For a plan, `train` may be left empty.
Dataset read_job_data(const DataSource& source, const DataContext& context);
TrainingData read_training_data(const TrainOptions& options, const DataContext& context);

}  // namespace rondo
