// The `rondo` program on simulated GPUs.

#include <set>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;

class Simulated : public WithSimulator {
 protected:
  void train(const Arguments& machine, const Arguments& flags) {
    const Outcome outcome = run_rondo(
        Arguments{"train", "--model", model_.path(), "--data", model_.path() / "train.jsonl",
                  "--out", out_.path(), "--overwrite", "--lr", "1e-3", "--save-dtype", "fp32"} +
            flags,
        Arguments{simulator_} + machine);
    log_ = outcome.err;
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    ASSERT_NE(outcome.err.find("cudasim"), std::string::npos) << "the run did not choose the GPU";
  }

  std::string log_;
  ModelCopy model_{"qwen3_yarn"};
  TempDir out_;
};

TEST_F(Simulated, GivesTheSameBitsOnOneGpuOrThreeInAnyOrder) {
  for (const char* dtype : {"bf16", "fp32"}) {
    const Arguments run = {"--dtype",      dtype, "--steps",         "3",
                           "--batch-size", "4",   "--micro-batches", "4"};
    train({"--gpus", "1"}, run);
    const std::string expected = bits_of_run(out_.path());
    const Arguments tight = {"--device-memory", "1M"};
    const std::pair<Arguments, Arguments> others[] = {
        {{"--gpus", "1", "--seed", "1"}, tight},
        {{"--gpus", "3", "--seed", "2"}, {}},
        {{"--gpus", "3", "--seed", "3"}, tight},
        {{"--gpus", "3", "--seed", "4", "--schedule", "mixed"}, tight}};
    for (const auto& [machine, flags] : others) {
      train(machine, run + flags);
      EXPECT_EQ(bits_of_run(out_.path()), expected) << dtype << " with seed " << machine[3];
    }
  }
}

TEST_F(Simulated, TrainsAMixtureToTheSameBitsAndNeverWaitsForItsRouter) {
  const fs::path model = fixtures_dir() / "families/gpt_oss_idle";
  for (const Arguments& kind :
       {Arguments{}, {"--lora-rank", "8", "--lora-targets", "all", "--quantize", "nf4"}}) {
    std::set<std::string> results;
    std::set<std::int64_t> waits;
    for (const auto& [gpus, steps] : {std::pair("1", "2"), {"3", "2"}, {"1", "1"}}) {
      const TempDir out;
      const Outcome outcome = run_rondo(
          Arguments{"train", "--model", model, "--data", model / "train.jsonl", "--out",
                    out / "run", "--steps", steps, "--batch-size", "3", "--micro-batches", "3",
                    "--lr", "1e-2", "--save-dtype", "fp32", "--device-memory", "400K"} +
              kind,
          {simulator_, "--gpus", gpus, "--seed", gpus, "--stats", out / "stats"});
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      if (*steps == '2')
        results.insert(read_file(out / (kind.empty() ? "run/model/model.safetensors"
                                                     : "run/adapter/adapter_model.safetensors")));
      const Json device = read_json_object(out / "stats").at("devices").at(0);
      if (*gpus == '1')
        waits.insert(device.at("stream_syncs").get<int>() +
                     device.at("blocking_copies").get<int>());
    }
    EXPECT_EQ(results.size(), 1U);
    EXPECT_EQ(waits.size(), 1U);
  }
}

TEST_F(Simulated, TrainsQwen35ToTheSameBitsOnOneGpuOrThree) {
  for (const char* name : {"qwen3_5", "qwen3_5_moe"}) {
    const fs::path model = fixtures_dir() / "hybrids" / name;
    std::set<std::string> results;
    for (const char* gpus : {"1", "3"}) {
      const Outcome outcome = run_rondo({"train",
                                         "--model",
                                         model,
                                         "--data",
                                         model / "train.jsonl",
                                         "--out",
                                         out_.path(),
                                         "--overwrite",
                                         "--steps",
                                         "2",
                                         "--batch-size",
                                         "3",
                                         "--no-shuffle",
                                         "--micro-batches",
                                         "3",
                                         "--lr",
                                         "1e-2",
                                         "--save-dtype",
                                         "fp32",
                                         "--device-memory",
                                         "8M"},
                                        {simulator_, "--gpus", gpus, "--seed", gpus});
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      results.insert(bits_of_run(out_.path()));
    }
    EXPECT_EQ(results.size(), 1U) << name;
  }
}

TEST_F(Simulated, BenchRuns) {
  const Outcome outcome = run_rondo(
      {"bench", "--model", model_.path(), "--batch-size", "2", "--max-length", "8",
       "--micro-batches", "2", "--warmup", "1", "--steps", "1", "--update", "async", "--json"},
      {simulator_, "--gpus", "2"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_NE(outcome.err.find("cuda:1 (cudasim"), std::string::npos) << outcome.err;
  const Json result = Json::parse(outcome.out);
  EXPECT_EQ(result.at("dtype"), "bf16");
  EXPECT_GT(result.at("device_bytes"), 0);
}

TEST_F(Simulated, DoctorMeasuresEachCardAndDisownsTheRates) {
  const Outcome outcome = run_rondo({"doctor", "--json"}, {simulator_, "--gpus", "2"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json found = Json::parse(outcome.out);
  EXPECT_EQ(found.at("simulated"), true);
  EXPECT_NE(found.at("advice").at(0).get<std::string>().find("mean nothing"), std::string::npos);
  ASSERT_EQ(found.at("devices").size(), 3U);
  const Json& card = found.at("devices").at(1);
  EXPECT_EQ(card.at("matmul_tflops").size(), 3U);
  EXPECT_GT(card.at("fp16_accumulation_tflops"), 0);
  EXPECT_FALSE(found.at("devices").at(2).contains("fp16_accumulation_tflops"));
  for (const char* kind : {"pinned", "staged"})
    EXPECT_GT(card.at("copy_bytes_per_second").at(kind).at("both"), 0);
  EXPECT_FALSE(found.at("devices").at(2).at("copy_bytes_per_second").contains("pinned"));
}

TEST_F(Simulated, DoctorGoesOnPastACardThatCannotBeUsed) {
  const Outcome outcome = run_rondo({"doctor", "--json"}, {simulator_, "--memory", "1M"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json devices = Json::parse(outcome.out).at("devices");
  EXPECT_EQ(devices.at(0).at("usable"), false);
  EXPECT_NE(devices.at(0).at("problem").get<std::string>().find("is free"), std::string::npos);
  EXPECT_GT(devices.at(1).at("matmul_tflops").at("fp32"), 0);
}

TEST_F(Simulated, GivesTheSameBitsAndNoPageableCopyInEveryHostMemoryMode) {
  const Arguments run = {"--steps",         "2", "--batch-size",    "2",
                         "--micro-batches", "2", "--device-memory", "1M"};
  constexpr std::int64_t kRings = 8 * (4 << 20);
  struct Case {
    Arguments flags;
    std::int64_t most_pinned;
    bool warns;
  };
  const Case cases[] = {
      {{}, INT64_MAX, false},
      {{"--host-memory", "pinned"}, INT64_MAX, false},
      {{"--host-memory", "staged", "--trace", out_ / "trace.json"}, kRings, false},
      {{"--pinned-limit", "256K"}, 256 << 10, true}};
  std::string expected;
  for (const Case& entry : cases) {
    SCOPED_TRACE(testing::PrintToString(entry.flags));
    const TempDir scratch;
    train({"--gpus", "2", "--stats", scratch / "stats.json"}, run + entry.flags);
    if (expected.empty()) expected = bits_of_run(out_.path());
    EXPECT_EQ(bits_of_run(out_.path()), expected);
    const Json stats = read_json_object(scratch / "stats.json");
    EXPECT_LE(stats.at("peak_pinned_bytes"), entry.most_pinned);
    for (const Json& device : stats.at("devices")) {
      EXPECT_EQ(device.at("pageable_bytes"), 0);
      EXPECT_EQ(device.at("blocking_copies"), 0);
    }
    EXPECT_EQ(log_.find("staging ring") != std::string::npos, entry.warns) << log_;
    EXPECT_EQ(log_.find("staging ring"), log_.rfind("staging ring")) << log_;
  }
  EXPECT_NE(read_file(out_ / "trace.json").find("cuda:1 compute"), std::string::npos);
}

TEST_F(Simulated, StartsInTheRamThatPlanSuggests) {
  const Arguments machine = {"--gpus", "3"};
  const Arguments run = {"--steps", "1", "--batch-size", "1", "--device-memory", "1M"};
  const Outcome plan = run_rondo(Arguments{"plan", "--model", model_.path(), "--data",
                                           model_.path() / "train.jsonl", "--ram", "1M", "--json"} +
                                     run,
                                 Arguments{simulator_} + machine);
  const std::string advice = Json::parse(plan.out)["fits_with"][0];
  train(machine, run + Arguments{"--ram", advice.substr(advice.rfind(' ') + 1)});
}

TEST_F(Simulated, AllocatesNothingAndUploadsWeightsAtMostTwiceInASteadyStep) {
  // Weights far larger than a step's activations, so that a third upload of any layer shows.
  constexpr std::int64_t kBlocks = 8;
  constexpr std::int64_t kWidth = 128;
  constexpr std::int64_t kInner = 384;
  constexpr std::int64_t kTokens = 8;
  constexpr std::int64_t kCap = 2200 << 10;
  model_.patch_config({{"hidden_size", kWidth},
                       {"intermediate_size", kInner},
                       {"num_hidden_layers", kBlocks},
                       {"vocab_size", 512},
                       {"layer_types", nullptr}});
  write_random_rows(model_.path() / "train.jsonl", 2, kTokens / 2, kTokens / 2, 512);
  const auto totals = [&](const char* gpus, const char* update, const char* steps) {
    const TempDir scratch;
    train({"--gpus", gpus, "--stats", scratch / "stats.json"},
          {"--from-scratch", "--update", update, "--steps", steps, "--micro-batches", "2",
           "--device-memory", std::to_string(kCap)});
    const Json stats = read_json_object(scratch / "stats.json");
    std::map<std::string, std::int64_t> sums = {
        {"host_allocs", stats.at("host_allocs")},
        {"peak_pinned_bytes", stats.at("peak_pinned_bytes")}};
    for (const Json& device : stats.at("devices")) {
      EXPECT_LE(device.at("peak_bytes"), kCap);
      for (const auto& item : device.items()) {
        if (item.value().is_number()) sums[item.key()] += item.value().get<std::int64_t>();
      }
    }
    return sums;
  };

  for (const auto& [gpus, update] : {std::pair{"1", "exact"}, std::pair{"3", "exact"},
                                     std::pair{"1", "async"}, std::pair{"3", "async"}}) {
    SCOPED_TRACE(std::string(update) + " on " + gpus);
    // In async, the third of the arrays that take turns is first pinned in step 2.
    const auto two_steps = totals(gpus, update, "2");
    const auto four_steps = totals(gpus, update, "4");
    const bool advises = log_.find("async would pay") != std::string::npos;
    EXPECT_EQ(advises, update == std::string("exact")) << log_;
    EXPECT_EQ(log_.find("async would"), log_.rfind("async would")) << log_;
    const auto per_step = [&](const char* key) {
      return (four_steps.at(key) - two_steps.at(key)) / 2.0;
    };
    for (const char* key :
         {"mallocs", "frees", "async_mallocs", "async_frees", "host_allocs", "peak_pinned_bytes",
          "device_syncs", "stream_syncs", "blocking_copies"}) {
      EXPECT_EQ(per_step(key), 0) << key;
    }
    EXPECT_EQ(four_steps.at("pageable_bytes"), 0);

    double weights = 0;
    for (const auto& entry : read_tensors(out_ / "model")) weights += 2.0 * entry.second.numel();
    // The tied head goes up once, as the embedding stays on the host. Each layer's input goes up at
    // most twice and its output's gradient once, with ids and padding beside them.
    const double head = 2.0 * 512 * kWidth;
    const double activations = 3 * (kBlocks + 2) * (2 * kTokens * kWidth + 512);
    EXPECT_LE(per_step("h2d_bytes"), 2 * weights - head + activations);
    EXPECT_GT(per_step("h2d_bytes"), 1.5 * weights);  // so the model did not fit
    EXPECT_LE(per_step("d2h_bytes"), weights + activations);
  }
}

}  // namespace
}  // namespace rondo::test
