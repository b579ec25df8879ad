#include "rondo/tests/tools/command.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <random>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"

namespace rondo::test {

std::filesystem::path rondo_program() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "rondo";
}

Outcome run_program(const Arguments& arguments) {
  const TempDir scratch;
  // GNU time measures the peak, since a child of this process would inherit this process's own.
  Arguments command =
      Arguments{"/usr/bin/time", "-q", "-f", "%M", "-o", scratch / "peak"} + arguments;
  std::vector<char*> argv;
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (scratch / "out").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, (scratch / "err").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &files, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  int status = 0;
  if (error != 0 || ::waitpid(child, &status, 0) != child) throw Error("cannot run " + command[0]);
  return {WEXITSTATUS(status), read_file(scratch / "out"), read_file(scratch / "err"),
          1024 * std::stoll(read_file(scratch / "peak"))};
}

Outcome run_rondo(const Arguments& arguments, const Arguments& launcher) {
  return run_program(launcher + Arguments{rondo_program()} + arguments);
}

void WithSimulator::find_simulator() {
  const char* simulator = std::getenv("RONDO_CUDASIM");
  if (simulator == nullptr) {
    ASSERT_EQ(std::getenv("RONDO_REQUIRE_CUDA"), nullptr) << "the simulator is required";
    GTEST_SKIP() << "RONDO_CUDASIM does not name the simulator";
  }
  simulator_ = simulator;
}

void write_random_rows(const std::filesystem::path& file, int rows, int shortest, int longest,
                       int vocab_size) {
  std::mt19937 random(0);
  std::string text;
  for (int row = 0; row < rows; ++row) {
    std::vector<unsigned> ids(shortest + random() % (longest - shortest + 1));
    for (unsigned& id : ids) id = random() % vocab_size;
    text += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(ids, ","));
  }
  write_file(file, text);
}

std::string bits_of_run(const std::filesystem::path& out) {
  std::string bits;
  for (const Json& line : read_json_lines(out / "metrics.jsonl")) {
    bits +=
        fmt::format("{} {}\n", line.at("loss").get<double>(), line.at("grad_norm").get<double>());
  }
  return bits +
         std::to_string(std::hash<std::string>()(read_file(out / "model/model.safetensors")));
}

}  // namespace rondo::test
