#pragma once

#include "rondo/runtime/hosts/messenger.h"

namespace rondo {

/// How many processes mpirun or srun has started, with this one. 1 if there is no launcher.
int launched_processes();

/// Joins them. Throws, with the remedy, if MPI is missing or does not know of them.
std::unique_ptr<Messenger> open_mpi();

}  // namespace rondo
