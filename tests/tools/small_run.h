// A tiny model and a few rows, for tests that compare whole runs of the program.

#pragma once

#include <gtest/gtest.h>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"

namespace rondo::test {

// All that must not depend on where a run was broken.
inline std::string course_of(const std::filesystem::path& out) {
  std::string course;
  for (Json line : read_json_lines(out / "metrics.jsonl")) {
    line.erase("tokens_per_second");
    line.erase("images_per_second");
    course += line.dump() + '\n';
  }
  return course +
         std::to_string(std::hash<std::string>()(read_file(out / "model/model.safetensors")));
}

class SmallRun : public testing::Test {
 protected:
  SmallRun() { write_random_rows(data_, 10, 4, 12, 32); }

  Arguments command(const Arguments& more) const {
    return Arguments{"train",        "--model", model_, "--data", data_,     "--out", out_,
                     "--batch-size", "2",       "--lr", "1e-2",   "--steps", "15"} +
           more;
  }
  Outcome run(const Arguments& more, const Arguments& launcher = {}) const {
    return run_rondo(command(more + Arguments{"--devices", "cpu"}), launcher);
  }
  Outcome succeed(const Arguments& more) const {
    Outcome outcome = run(more);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }
  std::string unbroken(const Arguments& more) const {
    succeed(more);
    std::string course = course_of(out_);
    std::filesystem::remove_all(out_);
    return course;
  }
  std::string refusal(const Arguments& arguments) const {
    const Outcome outcome = run_rondo(arguments);
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    return outcome.err;
  }

  TempDir scratch_;
  std::filesystem::path model_ = fixtures_dir() / "runs/model";
  std::filesystem::path data_ = scratch_ / "rows.jsonl";
  std::filesystem::path out_ = scratch_ / "run";
};

}  // namespace rondo::test
