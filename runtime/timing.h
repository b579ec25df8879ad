#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace rondo {

enum class Activity {
  forward,
  recompute,
  backward,
  weights_up,
  activations_up,
  gradients_up,
  activations_down,
  gradients_down,
  /// Adding gradients together on the host.
  combine,
  update,
  /// Between hosts.
  gradients_across,
  weights_across,
};

/// "forward", "weights up".
std::string_view to_string(Activity activity);

/// One stretch of work on one stream or thread.
struct Timing {
  Activity activity = Activity::forward;
  /// The loss is the last layer. For an update, the first layer that uses the block. -1 for none.
  int layer = -1;
  int micro_batch = -1;
  /// Of a copy; for an update, of the block's weights.
  std::size_t bytes = 0;
  /// Of a pass's kernels.
  double flops = 0;
  /// Seconds on std::chrono::steady_clock.
  double begin = 0;
  double end = 0;
  /// Unique to a stream: "cuda:0 compute", "host layers", "optimizer".
  std::string track = {};
};

/// Lines of text for a log: the milliseconds that each layer spent in forward, recomputation,
/// backward, copies up, copies down and updates, then the totals. Work that overlaps counts in
/// full.
std::string timing_table(std::span<const Timing> timings);

}  // namespace rondo
