// Runs under mpirun: over MPI with CPU devices, and over NCCL on simulated GPUs.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <set>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/train/share.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Ranks = std::vector<Arguments>;

class OnHosts : public WithSimulator {
 protected:
  void SetUp() override {
    if (RONDO_MPI == 0) GTEST_SKIP() << "this build has no MPI";
  }

  Arguments command(const Arguments& flags) const {
    return Arguments{"train",   "--model",   model_, "--data",       data_,      "--out",
                     out_,      "--threads", "1",    "--batch-size", "4",        "--steps",
                     "8",       "--lr",      "1e-3", "--schedule",   "constant", "--no-shuffle",
                     "--dtype", "fp32"} +
           flags;
  }
  // Over shared memory, so that no test depends on the machine's network.
  static Arguments mpirun() {
    return {"timeout",
            "300",
            "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
            "--mca",
            "pml",
            "ob1",
            "--mca",
            "btl",
            "self,vader"};
  }
  static Outcome launch(const Ranks& programs, Arguments line = mpirun()) {
    for (const Arguments& program : programs)
      line = line + Arguments{"-n", "1"} + program + Arguments{":"};
    line.pop_back();
    return run_program(line);
  }
  // `own` has each rank's further flags.
  Ranks programs(const Arguments& flags, const Ranks& own) const {
    Ranks all;
    for (const Arguments& more : own) {
      const bool has_devices = std::ranges::count(more, "--devices") > 0;
      all.push_back(prefix_ + Arguments{rondo_program()} + command(flags) + more +
                    (has_devices ? Arguments{} : Arguments{"--devices", "cpu"}));
    }
    return all;
  }
  Outcome succeed(const Arguments& flags, const Ranks& own) const {
    Outcome outcome =
        own.size() == 1 ? run_program(programs(flags, own)[0]) : launch(programs(flags, own));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    if (own.size() > 1) {
      EXPECT_THAT(outcome.err,
                  HasSubstr(fmt::format("all {} hosts end with the same weights", own.size())));
    }
    return outcome;
  }
  Outcome succeed(const Arguments& flags, int hosts) const { return succeed(flags, Ranks(hosts)); }

  std::string take_weights() const {
    const bool is_adapter = fs::exists(out_ / "adapter");
    const std::string bytes = read_file(
        out_ / (is_adapter ? "adapter/adapter_model.safetensors" : "model/model.safetensors"));
    fs::remove_all(out_);
    return std::to_string(std::hash<std::string>()(bytes));
  }
  fs::path checkpoint(int step) const { return out_ / fmt::format("checkpoints/step-{}", step); }

  void expect_reference(const std::string& kind, const Ranks& own) const {
    const Json expected = read_json_object(model_ / "expected.json");
    Arguments flags = {"--eval-data", data_, "--micro-batch-tokens", "100", "--bucket-size", "64K"};
    if (kind == "async") flags = flags + Arguments{"--update", "async"};
    if (kind == "lora") flags = flags + Arguments{"--adapter", model_ / "adapter"};
    if (kind == "aux") {
      flags = flags + Arguments{"--router-aux-loss-coef",
                                expected["hyperparameters"]["router_aux_loss_coef"].dump()};
    }
    EXPECT_THAT(succeed(flags, own).err, HasSubstr(prefix_.empty() ? "over MPI" : "over NCCL"));
    const Json& run = expected["runs"].at(kind);
    const std::vector<Json> lines = read_json_lines(out_ / "metrics.jsonl");
    ASSERT_EQ(lines.size(), 10);
    for (int step = 1; step <= 8; ++step) {
      EXPECT_NEAR(lines[step]["loss"], run["loss"][step - 1], 1e-4) << kind << step;
      EXPECT_NEAR(lines[step]["grad_norm"].get<double>() / run["grad_norm"][step - 1].get<double>(),
                  1, 1e-4)
          << kind << step;
    }
    EXPECT_NEAR(lines.back()["eval_loss"], run["final_eval_loss"], 1e-4) << kind;
    fs::remove_all(out_);
  }

  void use(const fs::path& model) {
    model_ = model;
    data_ = model / "train.jsonl";
  }
  static Ranks cards(int hosts) {
    Ranks own(hosts);
    for (int rank = 0; rank < hosts; ++rank)
      own[rank] = {"--device-memory", "32M", "--devices",
                   rank == 1 ? "cuda:1,3" : fmt::format("cuda:{}", rank)};
    return own;
  }

  TempDir scratch_;
  fs::path model_ = fixtures_dir() / "models/qwen3_yarn";
  fs::path data_ = model_ / "train.jsonl";
  fs::path out_ = scratch_ / "run";
  Arguments prefix_;
};

TEST_F(OnHosts, MatchPyTorchOverMpi) {
  expect_reference("exact", Ranks(2));
  expect_reference("async", {{"--devices", "cpu:0,1"}, {}, {}});
  expect_reference("exact", Ranks(5));  // more than a batch has rows
  use(fixtures_dir() / "families/qwen3_mixed");
  expect_reference("lora", Ranks(3));
}

TEST_F(OnHosts, BalanceExpertsOverAllTheirRows) {
  use(shared_dir() / "reference/qwen3_moe");
  SKIP_WITHOUT(model_);
  expect_reference("aux", Ranks(5));
}

TEST_F(OnHosts, ComparePairsAsPyTorchDoes) {
  const Json expected = read_json_object(fixtures_dir() / "preferences/expected.json");
  model_ = fixtures_dir() / expected["base"].get<std::string>();
  data_ = fixtures_dir() / "preferences/pairs.jsonl";
  succeed({"--loss", "dpo", "--beta", expected["beta"].dump(), "--eval-data", data_}, 5);
  const std::vector<Json> lines = read_json_lines(out_ / "metrics.jsonl");
  for (const std::string key : {"loss", "reward_margin", "reward_accuracy"}) {
    for (int step = 1; step <= 8; ++step)
      EXPECT_NEAR(lines.at(step)[key], expected["full"]["steps"][step - 1][key], 1e-4)
          << key << step;
    EXPECT_NEAR(lines.back()["eval_" + key], expected["full"]["evaluation"][key], 1e-4) << key;
  }
}

TEST_F(OnHosts, MatchPyTorchOverNcclAndGetMpisBits) {
  find_simulator();
  if (simulator_.empty()) return;
  prefix_ = {simulator_, "--gpus", "4"};
  expect_reference("exact", cards(2));
  expect_reference("async", cards(3));
  std::set<std::string> weights;
  for (const char* collectives : {"nccl", "mpi"}) {
    succeed({"--dtype", "bf16", "--steps", "2", "--clip-norm", "0", "--collectives", collectives},
            cards(3));
    weights.insert(take_weights());
  }
  EXPECT_EQ(weights.size(), 1);
}

// With one row a step the others add zeros, so dividing the optimizer must change no bit.
TEST_F(OnHosts, UpdateTheirShardsAsOneHostWouldAndResumeOnAnyNumber) {
  const Ranks cases = {{"--dtype", "bf16", "--moments", "int8", "--update", "async"},
                       {"--dtype", "fp16", "--optimizer", "nadam"},
                       {"--dtype", "bf16", "--optimizer", "adafactor"},
                       {"--dtype", "bf16", "--lora-rank", "4"}};
  for (const Arguments& own : cases) {
    SCOPED_TRACE(fmt::format("{}", fmt::join(own, " ")));
    const Arguments flags =
        own + Arguments{"--batch-size", "1", "--clip-norm", "0", "--save-dtype", "fp32",
                        "--save-every", "2", "--resume"};
    succeed(flags, 1);
    const std::string expected = take_weights();
    for (const auto& [hosts, steps] : {std::pair(3, "2"), {2, "4"}, {1, "6"}, {2, "8"}})
      succeed(flags + Arguments{"--steps", steps}, hosts);
    const fs::path exported = scratch_ / "exported";
    EXPECT_EQ(run_rondo({"export", out_, "--out", exported / "model", "--overwrite"}).status, 0);
    EXPECT_EQ(read_json_object(checkpoint(6) / "checkpoint.json")["format_version"], 1);
    EXPECT_EQ(read_json_object(checkpoint(8) / "checkpoint.json")["format_version"], 2);
    const bool is_adapter = fs::exists(out_ / "adapter");
    EXPECT_EQ(take_weights(), expected);
    fs::rename(exported, out_);
    if (is_adapter) fs::rename(out_ / "model", out_ / "adapter");
    EXPECT_EQ(take_weights(), expected);
  }
}

TEST_F(OnHosts, AllFallBackIfOneFindsDamage) {
  const Arguments flags = {"--save-every", "4", "--resume", "--json"};
  succeed(flags, 2);
  const std::string expected = bits_of_run(out_);
  const fs::path file = checkpoint(8) / "optimizer-1.safetensors";
  std::string bytes = read_file(file);
  bytes.back() ^= 1;
  write_file(file, bytes);
  const Outcome outcome = succeed(flags, 2);
  EXPECT_THAT(outcome.err, HasSubstr("optimizer-1.safetensors: its checksum is wrong"));
  EXPECT_EQ(Json::parse(outcome.out)["resumed_from"], 4);
  EXPECT_EQ(bits_of_run(out_), expected);
}

// Later releases must pass this with the fixture as it is.
TEST_F(OnHosts, ResumeTheCheckpointOfFormatTwo) {
  const fs::path stored = fixtures_dir() / "runs/v2_three_hosts";
  fs::copy(stored, out_, fs::copy_options::recursive);
  const Outcome outcome = run_rondo(
      {"train", "--config", stored / "run.json", "--model", fixtures_dir() / "runs/model", "--data",
       fixtures_dir() / "runs/rows.jsonl", "--out", out_, "--resume", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out)["resumed_from"], 7);
  const std::vector<Json> expected = read_json_lines(stored / "metrics.jsonl");
  const std::vector<Json> found = read_json_lines(out_ / "metrics.jsonl");
  ASSERT_EQ(found.size(), 15);
  for (std::size_t i = 0; i < found.size(); ++i)
    EXPECT_NEAR(found[i]["loss"], expected[i]["loss"], 1e-4);
}

class OnHostsWithSignals : public OnHosts {
 protected:
  // The last of three gets it once there is a checkpoint. Each rank's status goes to the log.
  Outcome signal(const char* name) const {
    Ranks all = programs(endless_, Ranks(3));
    for (Arguments& program : all) {
      const std::string sends =
          &program != &all.back()
              ? ""
              : fmt::format(
                    R"(until [ -d "$0" ] || ! kill -0 $!; do sleep 0.01; done; kill -{} $!; [ {} != STOP ] || {{ sleep 5; kill -KILL $!; }};)",
                    name, name);
      program = Arguments{"bash", "-c", R"("$@" & )" + sends + R"( wait $!; echo "status $?" >&2)",
                          checkpoint(2)} +
                program;
    }
    return launch(all, mpirun() + Arguments{"--mca", "orte_allowed_exit_without_sync", "1"});
  }
  static std::int64_t count_in(const std::string& log, const std::string& text) {
    std::int64_t count = 0;
    for (std::size_t at = 0; (at = log.find(text, at)) != std::string::npos; ++at) ++count;
    return count;
  }

  Arguments endless_ = {"--steps",        "1000000", "--save-every", "2", "--keep", "100",
                        "--host-timeout", "3",       "--resume"};
};

TEST_F(OnHostsWithSignals, AllStopAndSaveWhenOneIsAskedTo) {
  const Outcome outcome = signal("TERM");
  EXPECT_EQ(count_in(outcome.err, "status 143"), 3) << outcome.err;
  EXPECT_EQ(count_in(outcome.out, "stopped after step"), 1);
  EXPECT_TRUE(fs::exists(checkpoint(read_json_lines(out_ / "metrics.jsonl").back()["step"])));
  EXPECT_TRUE(fs::exists(out_ / "model.stopped/model.safetensors"));
}

TEST_F(OnHostsWithSignals, TheOthersExitWhenOneDiesOrHangsAndFewerGoOn) {
  for (const char* name : {"KILL", "STOP"}) {
    const Outcome outcome = signal(name);
    EXPECT_EQ(count_in(outcome.err, "status 1\n"), 2) << outcome.err;
    EXPECT_EQ(count_in(outcome.err, "error: host 2"), 2) << outcome.err;
    const int last = read_json_lines(out_ / "metrics.jsonl").back()["step"];
    const Outcome resumed =
        succeed(endless_ + Arguments{"--steps", std::to_string(last + 2), "--json"}, 2);
    EXPECT_GE(Json::parse(resumed.out)["resumed_from"], 2);
    fs::remove_all(out_);
  }
}

TEST_F(OnHosts, GiveUpOnOneThatNeverJoins) {
  const Outcome outcome =
      launch({programs({"--host-timeout", "1"}, Ranks(1))[0], {"sleep", "200"}});
  EXPECT_THAT(outcome.err, HasSubstr("not all 2 hosts have joined within 10 s"));
}

TEST_F(OnHosts, AreRefusedIfTheyDiffer) {
  const auto refusal = [&](const std::function<void()>& change, const Arguments& flags = {}) {
    const Arguments first = programs({}, Ranks(1))[0];
    change();
    const Outcome outcome = launch({first, programs(flags, Ranks(1))[0]});
    use(fixtures_dir() / "models/qwen3_yarn");
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_FALSE(fs::exists(out_));
    return outcome.err;
  };
  EXPECT_THAT(refusal([] {}, {"--lr", "0.5"}),
              AllOf(HasSubstr("host 1"), HasSubstr("--lr is 0.001 there, and 0.5 here")));
  write_random_rows(scratch_ / "rows.jsonl", 32, 4, 12, 32);
  EXPECT_THAT(refusal([&] { data_ = scratch_ / "rows.jsonl"; }), HasSubstr("the data's checksum"));
  EXPECT_THAT(refusal([&] { data_ = scratch_ / "absent"; }), HasSubstr("absent: no such file"));
  const ModelCopy copy("qwen3_yarn");
  copy.change_weights([](ModelCopy::Tensors& tensors) {
    Tensor& norm = tensors["model.norm.weight"];
    norm = Tensor::zeros(norm.shape(), norm.dtype());
  });
  EXPECT_THAT(refusal([&] { model_ = copy.path(); }), HasSubstr("its first weights"));
  copy.patch_config({{"rms_norm_eps", 0.5}});
  EXPECT_THAT(refusal([&] { model_ = copy.path(); }), HasSubstr("rms_norm_eps"));
}

TEST_F(OnHosts, NeedNoMpiAlone) {
  const Outcome outcome = run_rondo(command({"--alone", "--devices", "cpu"}),
                                    {"env", "SLURM_STEP_NUM_TASKS=2", "LD_DEBUG=files"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("libc.so"), Not(HasSubstr("libmpi")), Not(HasSubstr("libnccl"))));
}

TEST(Shares, GoByDevicesAndLeaveNoRowOut) {
  const std::vector<std::int32_t> ids(10);
  const std::vector<Row> rows(12, {ids, ids});
  for (const auto& [host, count] : {std::pair(0, 6), {1, 2}, {2, 4}})
    EXPECT_EQ((Share{host, {3, 1, 2}}.of(rows).size()), count);
  EXPECT_TRUE(is_stand_in(Share{1, {1, 1}}.of(std::span(rows).first(1))));
}

TEST(PlansForHosts, DivideTheOptimizerAndPayForTheNetwork) {
  const ModelCopy model("qwen3_yarn");
  model.patch_config({{"hidden_size", 4096}, {"intermediate_size", 16384}});
  const auto plan = [&](const Arguments& flags) {
    return Json::parse(run_rondo(Arguments{"plan", "--model", model.path(), "--hardware", "4090",
                                           "--max-length", "64", "--json"} +
                                 flags)
                           .out);
  };
  const Json one = plan({"--batch-size", "4"});
  const Json four = plan({"--batch-size", "16", "--hosts", "4"});
  const double parameters = one["parameters"];
  EXPECT_NEAR((one["host_bytes"].get<double>() - four["host_bytes"].get<double>()) / parameters,
              7.5, 0.01);
  EXPECT_NEAR(four["network_bytes"].get<double>() / parameters, 3, 0.01);
  EXPECT_GT(one["device_limit"].get<double>() - four["device_limit"].get<double>(), 4 * (32 << 20));
  // With Adafactor, one of the four has one of the three blocks.
  const Json whole = plan({"--batch-size", "16", "--hosts", "4", "--optimizer", "adafactor"});
  EXPECT_NEAR(whole["network_bytes"].get<double>() / parameters, 2 * (2.0 / 3 + 3 * 1.0 / 3), 0.01);
  const Json slow = plan({"--batch-size", "16", "--hosts", "4", "--network-rate", "0.01"});
  EXPECT_NEAR(slow["predicted_tokens_per_second"].get<double>() / (1024 / (3 * parameters / 1e7)),
              1, 0.01);
}

}  // namespace
}  // namespace rondo::test
