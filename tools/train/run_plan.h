#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rondo/tools/train/trainer.h"

// What `rondo plan` does: will a run fit, and how fast will it be? docs/memory.md says more.

namespace rondo {

struct PlanOptions {
  /// The run. It needs no data and no `out`, and its model needs only a config.json.
  TrainOptions train;
  /// "8x4090". Empty for this machine.
  std::string hardware = {};
  /// In place of the machine's own, in bytes a second. The run's RuntimeOptions::ram is in place of
  /// the machine's too, and may be more than it has.
  std::optional<double> ram_rate = {};
  std::optional<double> link_rate = {};
  /// So many such machines, and what each one's network carries each way, in bytes a second.
  int hosts = 1;
  std::optional<double> network_rate = {};
};

/// Times and speeds are predictions. If the run lacks only RAM, the figures are for a machine that
/// has enough. If it does not fit the device, there is no plan, and the speed is 0.
struct RunPlan {
  std::int64_t parameters = 0;
  /// The process's peak, and the peak in use on one device.
  std::size_t host_bytes = 0;
  std::size_t device_bytes = 0;
  /// What the machine has. A run reserves all of a GPU's, whatever it uses.
  std::size_t host_limit = 0;
  std::size_t device_limit = 0;
  bool fits = false;
  /// If it does not: flags with which it would, each set by itself.
  std::vector<std::string> fits_with;
  /// Always: a family that Rondo cannot train is refused.
  bool can_train = true;

  Plan plan;
  int micro_batches = 0;
  int rounds = 0;
  double predicted_tokens_per_second = 0;
  bool async_pays = false;
  /// With data: of the training steps, and for the weights downloaded and saved.
  std::optional<double> predicted_hours;
  std::optional<std::size_t> disk_bytes;

  /// All of that for a reader, with a drawing of the schedule, in lines of up to 100 columns.
  std::string text;
  /// With data.
  std::optional<std::size_t> checkpoint_bytes = {};
  /// What each host sends in a step. Memory, too, is each host's; the speed is that of all.
  std::size_t network_bytes = 0;
};

/// Downloads no weights, and allocates none. A run that does not fit is no error.
RunPlan plan_run(const PlanOptions& options, const Log& log = {});

}  // namespace rondo
