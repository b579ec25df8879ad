#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace rondo::test {

using Arguments = std::vector<std::string>;

inline Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
  std::int64_t peak_resident_bytes = 0;
};

std::filesystem::path rondo_program();
Outcome run_program(const Arguments& arguments);
/// Runs the `rondo` program, through `launcher` if there is one.
Outcome run_rondo(const Arguments& arguments, const Arguments& launcher = {});

/// For tests that start the simulator, which tools/test finds and names in RONDO_CUDASIM.
class WithSimulator : public testing::Test {
 protected:
  void SetUp() override { find_simulator(); }
  void find_simulator();

  std::string simulator_;
};

/// Writes rows of token ids below `vocab_size`, with lengths from `shortest` to `longest`.
void write_random_rows(const std::filesystem::path& file, int rows, int shortest, int longest,
                       int vocab_size);

/// A finished run's losses, gradient norms and weights, to compare bit for bit.
std::string bits_of_run(const std::filesystem::path& out);

}  // namespace rondo::test
