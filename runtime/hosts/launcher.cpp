#include "rondo/runtime/hosts/launcher.h"

#include <algorithm>
#include <cstdlib>

#include "rondo/core/check.h"
#include "rondo/core/plugin.h"

namespace rondo {

int launched_processes() {
  // SLURM_NTASKS would not do: a batch script has it too, and is one process.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* count = std::getenv(name))
      return static_cast<int>(std::clamp(std::strtol(count, nullptr, 10), 1L, 1L << 20));
  }
  return 1;
}

std::unique_ptr<Messenger> open_mpi() {
  const int launched = launched_processes();
  const std::string start = fmt::format("this is one of {} processes of a launcher", launched);
  const char* or_alone = "If each is to be a run of its own, add --alone.";
  const std::filesystem::path plugin = find_plugin("mpi");
  RONDO_CHECK(!plugin.empty() && *RONDO_MPI_LIBRARY != '\0',
              "{}, and this build has no MPI. Install its headers (on Debian, libopenmpi-dev), and "
              "build again. {}",
              start, or_alone);
  const std::string problem = load_library(RONDO_MPI_LIBRARY, RONDO_MPI_DIR);
  RONDO_CHECK(problem.empty(),
              "{}, and the MPI that Rondo was built with cannot be loaded ({}). Install it, or add "
              "its folder to LD_LIBRARY_PATH. {}",
              start, problem, or_alone);
  const auto open =
      reinterpret_cast<decltype(&rondo_open_mpi_1)>(load_from_plugin(plugin, "rondo_open_mpi_1"));
  std::unique_ptr<Messenger> messenger;
  try {
    messenger.reset(open());
  } catch (const std::runtime_error& error) {
    throw Error(error.what());
  }
  RONDO_CHECK(messenger->size() == launched,
              "{}, but MPI finds {}. Use the mpirun that goes with {}, or `srun --mpi=pmix`. {}",
              start, messenger->size(), RONDO_MPI_LIBRARY, or_alone);
  return messenger;
}

}  // namespace rondo
