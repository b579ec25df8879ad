#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "rondo/models/decoder.h"
#include "rondo/models/packing.h"
#include "rondo/optim/options.h"
#include "rondo/runtime/simulation.h"
#include "rondo/tools/data/batch_order.h"
#include "rondo/tools/train/hardware.h"
#include "rondo/tools/train/share.h"
#include "rondo/tools/train/trainer.h"

// What a run will take, worked out without allocating its model. `rondo plan` prints this, and
// `train` and `eval` start only if it fits.

namespace rondo {

/// The limit that applies when --max-length is not given.
std::int64_t default_max_length(std::int64_t max_positions);

/// Whether a step of full rows is small enough to plan without data.
bool can_imagine_rows(std::int64_t batch_size, std::int64_t max_length);

/// Batches that a run trains on or evaluates.
struct Workload {
  /// Without data, every row is as long as it may be, and all of it is labels.
  const Dataset* data = nullptr;
  bool trains = false;
  /// Without one, rows come in file order.
  std::optional<std::uint64_t> seed = {};
  /// In place of the epochs.
  std::optional<std::int64_t> steps = {};
  double epochs = 1;

  BatchOrder order(std::int64_t batch_size) const { return {*data, batch_size, seed}; }
  std::int64_t batches(std::int64_t batch_size) const {
    return steps ? *steps : order(batch_size).count_batches(epochs);
  }
};

/// All but the model that decides a run's memory and speed.
struct Scenario {
  JobOptions job;
  Hardware hardware;
  UpdateMode update = UpdateMode::exact;
  std::optional<Plan> plan = {};
  /// The first is the one whose plan and speed count.
  std::vector<Workload> workloads = {};
  AnyOptions optimizer = {};
  Share share = {};
  /// Of MPI, whose buffers are in host memory.
  std::size_t bucket_bytes = 0;

  DType dtype() const { return job.dtype.value_or(hardware.default_dtype()); }
};

/// A host's share of a workload's batches, under one split.
struct Survey {
  BatchBounds largest;
  // Of the mean step:
  double tokens = 0;
  double label_tokens = 0;
  /// The length of the row that a token is in.
  double row_length = 0;
  std::int64_t batches = INT64_MAX;
  /// False for a run so long that only its start was looked at.
  bool is_complete = true;
  /// Of the mean step, on all hosts.
  double all_tokens = 0;
};

struct HostParts {
  std::size_t weights = 0;
  std::size_t gradients = 0;
  /// Moments, and what makes the weights fp32 masters.
  std::size_t optimizer = 0;
  std::size_t activations = 0;
  std::size_t cpu_devices = 0;
  std::size_t program = 0;
  std::size_t network = 0;

  std::size_t state() const { return weights + gradients + optimizer + network; }
  std::size_t total() const { return state() + activations + cpu_devices + program; }
};

/// What one device holds at its fullest.
struct DeviceParts {
  std::size_t weights = 0;
  std::size_t gradients = 0;
  std::size_t activations = 0;
  /// Weights that go up early, for the next visit.
  std::size_t prefetched = 0;
  std::size_t shelf = 0;

  std::size_t total() const { return weights + gradients + activations + prefetched + shelf; }
};

struct Forecast {
  /// With the devices' cap.
  Machine machine;
  /// The split was lowered from `wanted_tokens` if the two differ.
  Split split;
  std::int64_t wanted_tokens = 0;
  /// For each workload.
  std::vector<Survey> surveys;
  HostParts host;
  DeviceParts device;

  /// If not even one layer fits a device: why, and the cap that would do. There is then no
  /// schedule.
  std::string too_large;
  std::size_t least_device_memory = 0;
  /// Of the first workload.
  PlanRequest request;
  Schedule schedule;

  bool fits_device() const { return too_large.empty(); }
  bool fits_host() const { return host.total() <= machine.host_memory; }
  bool fits() const { return fits_device() && fits_host(); }
  int rounds() const { return (request.micro_batches - 1) / schedule.round_size + 1; }
};

/// Forecasts for one model. It remembers what it has measured, so alternatives are cheap to try.
class Forecaster {
 public:
  enum class Effort {
    /// One layer a stage, with no search.
    rough,
    /// The plan that the runtime will start with.
    full,
  };

  explicit Forecaster(DecoderConfig config) : config_(std::move(config)) {}

  const DecoderConfig& config() const { return config_; }
  /// It has no memory.
  const Decoder& decoder(DType dtype);
  /// Of the base.
  std::int64_t parameter_count(const Scenario& scenario);
  /// A batch with those shapes, as the model takes it.
  Batch example(const BatchBounds& bounds, bool trains) const;
  std::int64_t max_length(const JobOptions& job) const;
  /// The model's part of the host's memory, if no step has rounds.
  HostParts state(const Scenario& scenario);
  /// Of the trained weights, for the host that updates the most.
  double owned_share(const Scenario& scenario);
  /// What that and the program leave.
  std::size_t spare_host_memory(const Scenario& scenario);
  /// The cap for each device.
  std::size_t device_memory(const Scenario& scenario);

  /// Throws InputError for a user's plan that is not whole or does not fit.
  Forecast forecast(const Scenario& scenario, Effort effort = Effort::full);
  /// The first workload's mean step, to be simulated.
  PlanRequest typical_request(const Scenario& scenario, const Forecast& forecast);

 private:
  const Survey& survey(const Scenario& scenario, std::size_t workload, const Split& split);
  PlanRequest request(const Scenario& scenario, bool trains, const BatchBounds& bounds,
                      bool saves_attention);
  std::vector<PlanRequest> settle_split(const Scenario& scenario, Forecast& forecast,
                                        bool saves_attention);
  Forecast forecast(const Scenario& scenario, Effort effort, bool saves_attention);

  DecoderConfig config_;
  std::map<DType, std::unique_ptr<Decoder>> decoders_;
  std::map<std::tuple<const Dataset*, std::vector<std::int64_t>>, Survey> surveys_;
  std::map<std::vector<std::int64_t>, std::vector<LayerCost>> costs_;
};

/// Says that the forecast's split is not the one that was wanted.
std::string lowered_split(const Forecast& forecast);

/// "1.2 GiB: 80.0 MiB weights, ...", leaving out the parts that are empty.
std::string to_string(const HostParts& parts);
std::string to_string(const DeviceParts& parts);

}  // namespace rondo
