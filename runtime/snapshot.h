#pragma once

#include <filesystem>
#include <future>
#include <mutex>
#include <vector>

#include "rondo/core/json.h"
#include "rondo/optim/engine.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/runtime/snapshot_files.h"

// All that a pipeline's next step depends on, to and from a folder. docs/runs.md has the format.

namespace rondo {

struct TrainingState {
  Pipeline& pipeline;
  std::vector<NamedParameter> parameters;
  std::vector<NamedBuffer> buffers;
  OptimizerEngine& optimizer;
  /// Set if there are several. Each then writes files of its own, with the parts that it updates.
  std::optional<int> host = {};
};

/// The state as of the last step that was asked for. No weight is copied: later calls run on, and
/// the next update waits until `write` has read them all, or until this is destroyed.
class Snapshot {
 public:
  /// For the pipeline's thread, with no gradients gathered since that step. If there are buffers,
  /// it waits for the calls that change them.
  explicit Snapshot(const TrainingState& state);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot() { release(); }

  /// For any other thread, once. Returns what `restore` needs, when the files are on the disk.
  /// Of several hosts', that is any one with the `checksums` of all.
  Json write(const std::filesystem::path& folder);

 private:
  struct Arrays {
    Tensor newest;
    /// What the next step trains on. In `async`, that is the weights before the last update.
    Tensor trained_on;
  };

  Json write_files(const std::filesystem::path& folder);
  void release();

  const TrainingState& state_;
  std::vector<Arrays> arrays_;
  std::vector<Tensor> buffers_;
  std::uint64_t steps_;
  std::optional<LossScaler> scaler_;
  std::shared_future<float> next_scale_;
  std::future<void> updated_;
  std::promise<void> released_;
  std::once_flag release_once_;
};

/// Gives an idle pipeline the state in `folder`, for which `write` returned `record`. If it throws,
/// some of the state may have changed, and another `restore` can still replace it all. An
/// InputError that is no DamagedSnapshot means that the state is another model's or optimizer's.
void restore(const TrainingState& state, const std::filesystem::path& folder, const Json& record);

/// Of all the weights as they are stored, to tell one model from another.
std::string checksum_of_weights(Pipeline& pipeline, const std::vector<Parameter>& parameters);

}  // namespace rondo
