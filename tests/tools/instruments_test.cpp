// `rondo bench` and `rondo doctor`: their keys, arithmetic and errors, and never their speed.

#include <gmock/gmock.h>

#include <numeric>
#include <sstream>

#include "rondo/core/file.h"
#include "rondo/models/decoder.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/doctor/checkup.h"
#include "rondo/tools/train/bench.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class Bench : public testing::Test {
 protected:
  Bench() { fs::copy(whole_.path() / "config.json", bare_.path()); }

  Outcome run(const char* command, const Arguments& flags) const {
    return run_rondo(Arguments{command, "--model", bare_.path(), "--devices", "cpu", "--batch-size",
                               "4", "--max-length", "16"} +
                         flags,
                     {"/usr/bin/env", "-C", bare_.path()});
  }

  ModelCopy whole_{"qwen3_yarn"};
  TempDir bare_;
};

TEST_F(Bench, MeasuresThePlannedRunFromAConfigAlone) {
  for (const char* update : {"exact", "async"}) {
    const Arguments flags = {
        "--steps",         "3",  "--update", update, "--micro-batch-tokens", "32",
        "--device-memory", "2M", "--json"};
    const Outcome outcome = run("bench", flags);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const Json result = Json::parse(outcome.out);
    const auto number = [&](const char* key) { return result.at(key).get<double>(); };
    const std::vector<double> seconds = result.at("step_seconds");
    ASSERT_EQ(seconds.size(), 3U);
    const double rate = 3 * 4 * 16 / std::accumulate(seconds.begin(), seconds.end(), 0.0);
    EXPECT_NEAR(number("tokens_per_second") / rate, 1, 1e-12);
    EXPECT_LT(number("tokens_per_second_min"), number("tokens_per_second_max"));

    // Every matrix in the fixture is multiplied by once: its embedding is its head too. Each of its
    // 3 blocks has 2 heads of 64, with 2 products of 2 FLOPs on 8 keys, and twice that backward.
    double flops = 3 * (2 * 64) * (2 * 2 * 8) * 3;
    for (const auto& entry : read_tensors(whole_.path()))
      flops += entry.second.rank() == 2 ? 6 * static_cast<double>(entry.second.numel()) : 0;
    EXPECT_EQ(number("flops_per_token"), flops);
    EXPECT_NEAR(number("model_tflops") * 1e12 / (rate * flops), 1, 1e-12);
    EXPECT_GT(number("device_bytes"), 0);
    EXPECT_LE(number("device_bytes"), 2 << 20);

    const Json plan = Json::parse(run("plan", flags).out);
    for (const char* key : {"stages", "micro_batches", "parameters", "predicted_tokens_per_second"})
      EXPECT_EQ(result.at(key), plan.at(key)) << key;
    EXPECT_EQ(result.at("predicted_device_bytes"), plan.at("device_bytes"));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(bare_.path()), {}), 1) << "it wrote a file";
}

// The model outweighs the pages that CUDA's libraries touch when the process ends.
TEST_F(Bench, ReportsThePeakThatTheSystemSaw) {
  whole_.patch_config({{"vocab_size", 200'000}});
  const Outcome outcome =
      run_rondo({"bench", "--model", whole_.path(), "--devices", "cpu", "--batch-size", "1",
                 "--max-length", "8", "--steps", "1", "--warmup", "1", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const double reported = Json::parse(outcome.out).at("host_bytes");
  EXPECT_NEAR(reported / static_cast<double>(outcome.peak_resident_bytes), 1, 0.05);
}

TEST_F(Bench, TimesOnlyStepsWithAnUpdateAndAnotherStepBehindThem) {
  BenchOptions options{{.job = {.model = bare_.path(),
                                .max_length = 8,
                                .batch_size = 2,
                                .dtype = DType::fp16,
                                .runtime = {.devices = "cpu"}},
                        .update = UpdateMode::async},
                       /*steps=*/2,
                       /*warmup=*/1};
  std::vector<double> seconds;
  options.train.on_step = [&](const StepReport& report) {
    seconds.push_back(16 / report.tokens_per_second);
  };
  const BenchResult result = bench(options);
  ASSERT_EQ(seconds.size(), 4U);
  EXPECT_THAT(result.step_seconds, testing::ElementsAre(seconds[1], seconds[2]));

  whole_.patch_config({{"initializer_range", 1e4}});
  options.train.job.model = whole_.path();
  EXPECT_THAT(error_of<Error>([&] { bench(options); }), HasSubstr("had no update"));
}

TEST_F(Bench, PrintsATableAndTimesLayersOutsideTheWindow) {
  const Outcome outcome = run("bench", {"--steps", "2", "--warmup", "1", "--timings"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  for (const char* text : {"predicted", "tokens_per_second", "model_tflops", "host_bytes",
                           "device_bytes", "Over 2 steps of 64 tokens"})
    EXPECT_THAT(outcome.out, HasSubstr(text));
  EXPECT_THAT(outcome.err, HasSubstr("measuring steps 2 to 3 of 5"));
  EXPECT_THAT(outcome.err, HasSubstr("timings of step 5"));
}

TEST_F(Bench, RefusesBadFlags) {
  const std::pair<Arguments, const char*> cases[] = {
      {{"--steps", "0"}, "--steps must be"},
      {{"--steps", "9223372036854775807"}, "--steps must be"},
      {{"--warmup", "0"}, "--warmup must be"},
      {{"--batch-size", "9223372036854775807"}, "too large a step"},
      {{"--device-memory", "1K"}, "--device-memory"},
      {{"--plan", "absent.json"}, "given to --plan"},
      {{"--out", "run"}, "not expected"}};
  for (const auto& [flags, message] : cases) {
    const Outcome outcome = run("bench", flags);
    EXPECT_EQ(outcome.status, 2) << flags[0];
    EXPECT_THAT(outcome.err, HasSubstr(message));
    EXPECT_EQ(outcome.out, "");
  }
}

TEST(BenchArithmetic, WeighsStepsByTheirTime) {
  const Throughput speed = throughput_of(120, std::vector<double>{4, 1, 3, 2});
  EXPECT_EQ(speed.tokens_per_second, 48);
  EXPECT_EQ(speed.slowest, 30);
  EXPECT_EQ(speed.median, 50);
  EXPECT_EQ(speed.fastest, 120);
}

TEST(BenchArithmetic, CountsTheFlopsOfLlama8B) {
  // It has 8,030,261,248 parameters, less an untied embedding and 65 norms that multiply no matrix.
  const DecoderConfig config{.vocab_size = 128'256,
                             .hidden_size = 4096,
                             .intermediate_size = 14'336,
                             .blocks = std::vector<BlockConfig>(32),
                             .heads = {32, 8, 128}};
  const double weights = 8'030'261'248.0 - 128'256.0 * 4096 - 65 * 4096;
  EXPECT_EQ(model_flops_per_token(config, 2048), 6 * weights + 12.0 * 32 * 4096 * 2048 / 2);
}

DeviceCheckup made_up_card(int index, double tflops) {
  return {.kind = DeviceKind::cuda,
          .index = index,
          .name = "cuda:" + std::to_string(index),
          .memory = std::size_t{24} << 30,
          .numa_node = 0,
          .matmul_rates = {{DType::bf16, tflops * 1e12}},
          .pinned = CopyRates{25e9, 24e9, 20e9},
          .staged = CopyRates{9e9, 8e9, 5e9}};
}

// Nothing is wrong with it.
Checkup made_up_machine() {
  return {.processor = "Made-up",
          .simd = "AVX2",
          .threads = 16,
          .limits = {.processors = 16},
          .available_memory = 140'000'000'000,
          .numa_nodes = {{0, {0, 1, 2, 3, 8, 10, 11}}},
          .host_memory_rate = 100e9,
          .optimizer_rate = 2e9,
          .has_card = true,
          .devices = {made_up_card(0, 120), made_up_card(1, 125)}};
}

TEST(Doctor, GivesASoundMachineOnlyItsSizes) {
  // 120 TFLOP/s over 20 GB/s; 240 TFLOP/s over 6 FLOPs and 2 billion a second; 140 GB over 14.
  EXPECT_THAT(advise(made_up_machine()),
              testing::ElementsAre(HasSubstr("about 6,000 tokens"),
                                   AllOf(HasSubstr("of 20,000 tokens"), HasSubstr("under 180,000")),
                                   HasSubstr("10,000 million parameters in bf16")));
  for (const char* text :
       {"node 0: processors 0-3,8,10-11", "cuda:1, 24.0 GiB usable", "bf16 125 TFLOP/s",
        "up 25.0 GB/s, down 24.0 GB/s; both at once, 20.0 GB/s each", "--update"})
    EXPECT_THAT(to_string(made_up_machine()), HasSubstr(text));
}

TEST(Doctor, AdvisesOnEachFaultWithFlagsThatExist) {
  const std::pair<void (*)(Checkup&), const char*> cases[] = {
      {[](Checkup& c) { c.devices[0].problem = "too old"; }, "train with --devices cuda:1."},
      {[](Checkup& c) { c.devices[0].problem = c.devices[1].problem = "full"; }, "--devices cpu"},
      {[](Checkup& c) { c.devices.clear(), c.cuda_problem = "no driver"; }, "used: no driver"},
      {[](Checkup& c) { c.devices.clear(); }, "8,800 million parameters in fp32"},
      {[](Checkup& c) { c.threads = 64; }, "--threads 16"},
      {[](Checkup& c) { c.limits.cpu_quota = 2.5; }, "allows 2.5 of the 16"},
      {[](Checkup& c) { c.simd = "baseline"; }, "without AVX2"},
      {[](Checkup& c) { c.devices[1].numa_node = 1; }, "cuda:1 is on NUMA node 1"},
      {[](Checkup& c) { c.devices[1].pinned.reset(); }, "--host-memory staged"},
      {[](Checkup& c) { c.devices[1].pinned.reset(); }, "about 24,000 tokens"},
      {[](Checkup& c) { c.devices[1].pinned->download = 3e9; }, "cuda:1 copies at only 3.0 GB/s"},
      {[](Checkup& c) { c.devices.push_back(made_up_card(2, 40)); },
       "cuda:0,1 should be 2.0 times"},
      {[](Checkup& c) { c.host_memory_rate = 40e9; }, "carry 80.0 GB/s in all"},
      {[](Checkup& c) { c.host_memory_rate = 40e9; }, "about 12,000 tokens"},
      {[](Checkup& c) { c.is_simulated = true; }, "mean nothing"}};
  const std::string help = run_rondo({"train", "--help"}).out;
  for (const auto& [spoil, expected] : cases) {
    Checkup checkup = made_up_machine();
    EXPECT_THAT(advise(checkup), Not(Contains(HasSubstr(expected))));
    spoil(checkup);
    EXPECT_THAT(advise(checkup), Contains(HasSubstr(expected)));
    std::istringstream words(to_string(checkup));
    for (std::string word; words >> word;) {
      if (!word.starts_with("--")) continue;
      EXPECT_THAT(help, HasSubstr(word.substr(0, word.find('.')) + ' '));
    }
  }
}

TEST(Doctor, DrawsNothingFromSimulatedRates) {
  Checkup checkup = made_up_machine();
  checkup.is_simulated = true;
  checkup.devices[0].pinned->upload = checkup.host_memory_rate = 1;
  EXPECT_THAT(advise(checkup), testing::ElementsAre(HasSubstr("simulated"), HasSubstr("RAM")));
}

TEST(Doctor, ReadsTheTightestLimits) {
  const TempDir root;
  const auto write = [&](const char* file, const char* text) {
    fs::create_directories((root / file).parent_path());
    write_file(root / file, text);
  };
  write("proc/cpuinfo", "model\t: 85\nmodel name\t: Made-up: 2 GHz\n");
  EXPECT_EQ(processor_name(root.path()), "Made-up: 2 GHz");
  write("proc/self/cgroup", "1:memory:/\n0::/a/b\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/a/b/memory.max", "max\n");
  EXPECT_FALSE(process_limits(root.path()).memory);
  EXPECT_FALSE(process_limits(root.path()).cpu_quota);
  write("sys/fs/cgroup/a/b/memory.max", "2000\n");
  write("sys/fs/cgroup/a/memory.max", "1000\n");
  write("sys/fs/cgroup/a/cpu.max", "50000 100000\n");
  EXPECT_EQ(process_limits(root.path()).memory, 1000U);
  EXPECT_EQ(process_limits(root.path()).cpu_quota, 0.5);
}

TEST(Doctor, MeasuresTheCpu) {
  const Outcome outcome = run_rondo({"doctor", "--devices", "cpu", "--threads", "2", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json found = Json::parse(outcome.out);
  EXPECT_EQ(found.at("threads"), 2);
  for (const char* key : {"processor", "simd", "cpu_quota", "memory_limit_bytes",
                          "locked_limit_bytes", "numa_nodes", "advice"})
    EXPECT_TRUE(found.contains(key)) << key;
  for (const char* key :
       {"/available_bytes", "/host_bytes_per_second", "/optimizer_parameters_per_second",
        "/devices/0/matmul_tflops/bf16", "/devices/0/copy_bytes_per_second/plain/both"})
    EXPECT_GT(found.at(Json::json_pointer(key)).get<double>(), 0) << key;
  EXPECT_EQ(run_rondo({"doctor", "--devices", "tpu"}).status, 2);
}

}  // namespace
}  // namespace rondo::test
