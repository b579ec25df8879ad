#pragma once

#include "rondo/core/master_weights.h"
#include "rondo/runtime/hosts/cluster.h"
#include "rondo/runtime/hosts/shards.h"

namespace rondo {

/// The lead calls `use` with a reader that fetches each piece of `parameters` from the hosts that
/// have its masters. The others answer until it has returned.
void read_all_masters(Cluster& cluster, const Shards& shards,
                      const std::vector<NamedParameter>& parameters,
                      const std::function<void(const WeightReader&)>& use);

}  // namespace rondo
