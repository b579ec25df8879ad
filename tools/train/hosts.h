#pragma once

#include "rondo/runtime/hosts/link.h"
#include "rondo/tools/train/share.h"
#include "rondo/tools/train/trainer.h"

// How a run's hosts find each other, and make sure that they are running the same.

namespace rondo {

void check_hosts_options(const HostsOptions& options);
/// Whether the run has more than one.
bool has_hosts(const TrainOptions& options);

std::unique_ptr<Cluster> join_hosts(const TrainOptions& options);

/// Throws on all hosts, naming the differences, unless they have the same `description`.
void check_same_on_all(Cluster& cluster, const Json& description);
/// Under their flags, without those that may differ, such as devices and the paths of inputs.
Json shared_part_of(const Json& settings);
/// That for the flags, before anything is read. It also checks that all hosts see `out`.
void check_same_options(Cluster& cluster, const TrainOptions& options);

/// One host's place in a run.
struct Membership {
  Cluster& cluster = Cluster::alone();
  Share share = {};
  /// Null on one host.
  std::unique_ptr<Link> link = {};
  /// What the link takes of host memory once it is used.
  std::size_t bucket_bytes = 0;
  /// For what concerns this host alone.
  Log own_log = {};
};

/// Connects the hosts, and fits `job` to this one: processes on one machine share what it has.
Membership take_place(Cluster& cluster, const HostsOptions& options, JobOptions& job,
                      const Log& log);

/// Runs `action`. If that throws, the others learn why before anything is torn down, since that
/// may wait for them.
template <class Action>
auto telling_hosts(Cluster& cluster, const Action& action) {
  try {
    return action();
  } catch (...) {
    cluster.fail(std::current_exception());
    throw;
  }
}

}  // namespace rondo
