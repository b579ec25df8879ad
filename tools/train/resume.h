#pragma once

#include "rondo/runtime/snapshot.h"
#include "rondo/tools/train/checkpoint.h"
#include "rondo/tools/train/run.h"

namespace rondo {

/// The record of the checkpoint that the run would resume from. Null if it starts over.
Json find_record_to_resume(const TrainOptions& options);

/// Gives what was left to a default the value that it had, since a default may depend on the
/// machine or the day.
TrainOptions with_stored_defaults(TrainOptions options, const Json& record);

/// Throws, with the differences, unless `run` may go on from the record. It warns of those that
/// are allowed. Weights are compared only if `run` has their checksum.
void check_same_run(const Json& record, const Run& run, const TrainOptions& options,
                    const Log& log);

/// Restores the newest checkpoint that is whole, and sets the newer ones aside.
Progress restore_newest(const TrainingState& state, const Run& run, const TrainOptions& options,
                        const Log& log);

}  // namespace rondo
