#pragma once

#include <cstddef>
#include <functional>

#include "rondo/core/error.h"

namespace rondo {

enum class Collectives { automatic, nccl, mpi };

/// For a run on several hosts; see docs/hosts.md.
struct HostsOptions {
  /// If mpirun or srun has started several processes, they train one model together. Each makes
  /// the same call. A program that starts MPI itself needs MPI_THREAD_SERIALIZED, and must not use
  /// MPI during the call unless it has MPI_THREAD_MULTIPLE.
  bool join = false;
  Collectives collectives = Collectives::automatic;
  /// In bytes.
  std::size_t bucket_size = std::size_t{32} << 20;
  /// Seconds for which a host may be silent.
  double timeout = 60;
  /// Told at once, on another thread, that another host has failed or fallen silent. The call
  /// throws the same once its queued steps have ended. Either way, MPI is then of no further use.
  std::function<void(const Error&)> on_failure = {};
};

}  // namespace rondo
