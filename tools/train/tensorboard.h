#pragma once

#include <cstdint>
#include <string>

#include "rondo/core/json.h"

// The bytes of TensorBoard's event files: TFRecords of TensorFlow's `Event` messages.

namespace rondo::tensorboard {

/// The head of a file. Readers drop what earlier files have from `first_step` on.
std::string file_start(double wall_time, std::int64_t first_step);
/// The numbers in a line of metrics.jsonl, as train/KEY, or for eval_KEY as eval/KEY.
std::string scalars_of(const Json& line, double wall_time);

}  // namespace rondo::tensorboard
