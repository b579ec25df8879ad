#pragma once

#include <unordered_map>
#include <vector>

#include "rondo/core/parameter_block.h"

namespace rondo {

/// Which host updates which weights. Each has one range of every block that trains.
class Shards {
 public:
  /// Ranges end where the optimizer's batches do, so that no bit depends on them. For an optimizer
  /// that needs `whole_parameters`, each block goes to one host.
  Shards(const std::vector<Parameter>& trained, int hosts, bool whole_parameters);

  /// Before the weights are loaded: has the blocks keep masters for that host's ranges alone.
  void assign(int rank) const;
  Range range_of(const ParameterBlock& block, int rank) const;
  /// Of all the weights, for the host that has the most.
  double largest_share() const;

 private:
  /// One more than there are hosts.
  std::unordered_map<ParameterBlock*, std::vector<std::int64_t>> cuts_;
};

}  // namespace rondo
