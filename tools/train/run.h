#pragma once

#include "rondo/core/json.h"
#include "rondo/tools/train/loop.h"

// A training run from its first evaluation to its saved model, for any kind of model.

namespace rondo {

class RunFolder;

struct Run {
  Trainee trainee;
  LrSchedule schedule;
  Json settings;
  /// What a run that is resumed must share: its `model` and its `data`. Also the hub's `commit`.
  Json identity = {};
  /// Empty if there is nothing to evaluate on.
  std::function<EvalResult()> evaluate = {};
  /// Loads the weights, if need be. Returns their checksum, or nothing if they are random.
  std::function<std::string()> load = {};
  /// Writes the model to a folder that does not exist yet. Every host calls it.
  std::function<void(const std::filesystem::path&)> save = {};
  /// Writes all of it but the weights, which are in fp32, to one that does. For any thread.
  std::function<void(const std::filesystem::path&)> write_model_files = {};
  /// Of each parameter, in what `save` writes. For any thread.
  std::function<std::vector<DType>()> saved_dtypes = {};
};

TrainResult conduct(Run run, RunFolder& folder, const TrainOptions& options, const Log& log);

/// Throws if the loss is not finite.
EvalResult checked(const EvalResult& result, DType dtype);

}  // namespace rondo
