#pragma once

#include "rondo/tools/train/trainer.h"

// `train` and `evaluate` for image models.

namespace rondo::images {

/// Decided without the network: by the model's name or files, and for a hub id by the data.
bool is_image_job(const JobOptions& options);

TrainResult train(const TrainOptions& options, const Log& log);
EvalResult evaluate(const JobOptions& options, const Log& log);

}  // namespace rondo::images
