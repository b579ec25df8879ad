// `--config`: flags that are read from a file.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "rondo/tests/tools/small_run.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;

class ConfigFile : public SmallRun {
 protected:
  Arguments with(const std::string& yaml, const char* command = "train") const {
    write_file(scratch_ / "run.yaml", yaml);
    return {command, "--config", scratch_ / "run.yaml"};
  }
};

TEST_F(ConfigFile, HoldsAnyFlagAndGivesWayToTheCommandLine) {
  write_random_rows(scratch_ / "more.jsonl", 3, 3, 5, 32);
  const std::string more = scratch_ / "more.jsonl:2";
  const std::string expected = unbroken({"--data", more, "--no-shuffle", "--beta1", "0.5", "--eps",
                                         "1e-3", "--eval-fraction", "0.2", "--save-dtype", "fp32"});
  const std::string yaml = fmt::format(
      "\xEF\xBB\xBF# a run\r\nmodel: {}\r\ndata: [{}, '{}']\nout: {}\nbatch_size: 2\nlr: "
      "5\nepochs: 9\nshuffle: no\n"
      "devices: cpu\noverwrite: true\nresume: false\nseed:\n--save-dtype: fp32\neval-fraction: "
      "0.2\n"
      "optimizer_options:\n  beta1: 0.1\n  eps: 1e-3\n",
      model_.string(), data_.string(), more, out_.string());
  const Outcome outcome =
      run_rondo(with(yaml) + Arguments{"--lr=1e-2", "--steps", "15", "--beta1", "0.5"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(course_of(out_), expected);
  for (const char* other : {"eval", "plan", "tokenize"})
    EXPECT_EQ(run_rondo(with(yaml, other)).status, 0) << other;

  const Outcome again =
      run_rondo({"train", "--config", out_ / "run.json", "--out", scratch_ / "again"});
  ASSERT_EQ(again.status, 0) << again.err;
  EXPECT_EQ(course_of(scratch_ / "again"), expected);
  EXPECT_EQ(read_file(scratch_ / "again/run.json"), read_file(out_ / "run.json"));
}

TEST_F(ConfigFile, NamesTheLineOfAMistake) {
  const std::pair<const char*, const char*> cases[] = {
      {"seed: 1\nbatchsize: 2",
       "run.yaml, line 2: there is no flag `batchsize`. Did you mean `batch-size`?"},
      {"learning_rate: 1", "Did you mean `lr`?"},
      {"\nlr: fast", "run.yaml, line 2: --lr is 'fast'"},
      {"lr: 1\nlr: 2", "line 2: `lr` is given twice"},
      {"lr: [1, 2]", "takes one value"},
      {"resume: maybe", "expected true or false"},
      {"data: [[a]]", "needs a value"},
      {"lr: 1\n seed: [", "not valid YAML"},
      {"- lr", "a flag and its value on each line"}};
  for (const auto& [yaml, cause] : cases)
    EXPECT_THAT(refusal(with(yaml) + Arguments{"--model", model_, "--out", out_}),
                HasSubstr(cause));
  EXPECT_THAT(refusal(command({"--save_evry", "2"})), HasSubstr("Did you mean --save-every?"));
}

}  // namespace
}  // namespace rondo::test
