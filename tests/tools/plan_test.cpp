// `rondo plan`, and that `train` does as it says.

#include <gmock/gmock.h>

#include <sstream>

#include "rondo/core/file.h"
#include "rondo/core/system.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/run_plan.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

Arguments words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

class Planning : public testing::Test {
 protected:
  Outcome run(const char* command, const std::string& flags) const {
    return run_rondo(Arguments{command, "--model", model_.path()} + words_of(flags));
  }

  Json plan(const std::string& flags) const {
    const Outcome outcome = run("plan", flags + " --json");
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out);
  }

  std::string files() const { return " --data " + data_ + " --out " + out_ + " --overwrite "; }

  void resize(int hidden, int inner, int blocks, int vocabulary) const {
    model_.patch_config({{"hidden_size", hidden},
                         {"intermediate_size", inner},
                         {"num_hidden_layers", blocks},
                         {"vocab_size", vocabulary},
                         {"layer_types", nullptr}});
  }
  // 7 billion parameters.
  void make_large() const {
    resize(4096, 16384, 32, 150'000);
    model_.patch_config({{"max_position_embeddings", 4096}});
  }

  ModelCopy model_{"qwen3_yarn"};
  std::string data_ = model_.path() / "train.jsonl";
  TempDir scratch_;
  std::string out_ = scratch_ / "run";
};

TEST_F(Planning, CountsEachOptimizersState) {
  resize(1024, 2048, 2, 4096);
  const std::string flags = "--hardware 1x4090 --batch-size 1 --max-length 16 ";
  const Json none = plan(flags + "--optimizer sgd");
  for (const auto& [optimizer, bytes] : {std::pair{"adamw", 8.0},
                                         {"adamw --moments bf16", 4},
                                         {"adam --moments int8", 2 + 4.0 / 256},
                                         {"sgd --momentum 0.9", 4},
                                         {"adafactor", 0.02}}) {
    const double more = plan(flags + "--optimizer " + optimizer)["host_bytes"].get<double>() -
                        none["host_bytes"].get<double>();
    EXPECT_NEAR(more / none["parameters"].get<double>(), bytes, 0.015) << optimizer;
  }
}

// 101 million parameters, never loaded: 0.75 GiB with int8 moments, and 1.3 with fp32 ones.
TEST_F(Planning, TellsTheRuntimeOfTheOptimizersState) {
  resize(1024, 4096, 8, 1000);
  const TrainOptions options{
      .job = {.model = model_.path(),
              .batch_size = 8,
              .micro_batches = 8,
              .dtype = DType::bf16,
              .runtime = {.devices = "cpu", .ram = resident_bytes() + (1200 << 20)}},
      .from_scratch = true,
      .optimizer_options = {{"moments", "int8"}}};
  Job job(options.job, &options, {});
  const Dataset data = read_job_data({.file = data_}, job.data_context());
  const Batch batch = job.plan({training_on(&data, options), {&data}}).surveys[1].largest.example();
  Scheduler& scheduler = scheduler_of(job.pipeline());
  const CallRequest evaluation{CallKind::inference, batch.inputs, batch.labels,
                               job.model().decoder().loss()};
  EXPECT_EQ(scheduler.plan(evaluation).round_size, 8);
  scheduler.expect_optimizer(8);
  EXPECT_EQ(scheduler.plan(evaluation).round_size, 1);
}

// 16 tokens a step, for which 14 GB cross a link of 0.1 GB/s more than once.
TEST_F(Planning, DoesNotRoundASlowRunToNoSpeed) {
  make_large();
  const Outcome outcome =
      run("plan", "--hardware 4090 --ram 256G --link-rate 0.1 --batch-size 1 --max-length 16");
  EXPECT_THAT(outcome.out, testing::ContainsRegex("predicted: 0\\.0*[1-9][0-9]? tokens/s"));
}

TEST(OptimizerChoice, AppliesAnyWeightDecayButTheDefault) {
  EXPECT_EQ(weight_decay_of(choose_optimizer({.weight_decay = 0.1, .optimizer = "sgd"})), 0.1);
  EXPECT_EQ(weight_decay_of(choose_optimizer({.optimizer = "sgd"})), 0);
  EXPECT_EQ(weight_decay_of(choose_optimizer({.weight_decay = 0, .optimizer = "rprop"})), 0);
  EXPECT_THROW(choose_optimizer({.weight_decay = 0.1, .optimizer = "rprop"}), InputError);
}

TEST_F(Planning, CountsTheParametersOfRealModels) {
  const fs::path folder = shared_dir() / "reference";
  SKIP_WITHOUT(folder);
  const auto plan_for = [](const fs::path& model) {
    return plan_run({{.job = {.model = model}}, "8x4090"});
  };
  const Json counts = read_json_object(folder / "configs/counts.json");
  ASSERT_FALSE(counts.empty());
  for (const auto& entry : counts.items()) {
    const RunPlan found = plan_for(folder / "configs" / entry.key());
    EXPECT_EQ(found.parameters, entry.value()["parameters"]) << entry.key();
    EXPECT_TRUE(found.can_train);
    std::istringstream lines(found.text.substr(found.text.find("machine")));
    for (std::string line; std::getline(lines, line);) EXPECT_LE(line.size(), 100U) << line;
    EXPECT_THAT(found.text, testing::ContainsRegex("\ndevice 7 +[FXB0-9=.-]{80}\noptimizer "));
  }
  for (const char* name : {"qwen3_moe", "gpt_oss", "gpt_oss_mxfp4"}) {
    EXPECT_EQ(plan_for(folder / name).parameters,
              read_json_object(folder / name / "expected.json")["parameters"]);
  }
}

TEST_F(Planning, ChargesExpertsForTheirMemoryAndOnlyTheChosenForTime) {
  resize(1024, 8192, 4, 1000);
  const char* flags = "--hardware 4090 --update async --batch-size 256 --link-rate 1000";
  const Json dense = plan(flags);
  // Three of the four blocks get 16 experts, any 4 of which are as wide as the dense MLP.
  model_.patch_config({{"model_type", "qwen3_moe"},
                       {"architectures", nullptr},
                       {"num_experts", 16},
                       {"num_experts_per_tok", 4},
                       {"moe_intermediate_size", 2048},
                       {"mlp_only_layers", {0}}});
  const Json sparse = plan(flags);
  EXPECT_EQ(sparse["parameters"].get<int>() - dense["parameters"].get<int>(),
            3 * (3 * 3 * 1024 * 8192 + 16 * 1024));
  const char* speed = "predicted_tokens_per_second";
  EXPECT_NEAR(sparse[speed].get<double>() / dense[speed].get<double>(), 0.9, 0.1);
}

TEST_F(Planning, PredictsWhatTheArithmeticAllowsAndNamesOtherLimits) {
  make_large();
  const std::string large_steps = "--hardware 8x4090 --batch-size 512 --max-length 2048";
  const Json found = plan(large_steps + " --update async");
  // 6 FLOPs a parameter with no recomputation and 8 with all, at 85% of 165.2 TFLOP/s.
  const double flops = 8 * 0.85 * 165.2e12 / found["predicted_tokens_per_second"].get<double>();
  EXPECT_NEAR(flops / found["parameters"].get<double>(), 7.5, 1.5);
  EXPECT_THAT(run("plan", large_steps).out, HasSubstr("limit     the devices' arithmetic"));
  EXPECT_THAT(run("plan", large_steps + " --link-rate 0.1").out, HasSubstr("limit     the links"));
  EXPECT_THAT(run("plan", large_steps + " --ram-rate 2").out, HasSubstr("limit     the RAM"));
  EXPECT_THAT(run("plan", "--hardware 8x4090 --batch-size 2").out, HasSubstr("too few micro"));
  EXPECT_EQ(plan("--hardware 8x4090")["async_pays"], true);
  EXPECT_EQ(plan("--hardware 4090 --batch-size 128 --ram 1T")["async_pays"], false);
}

TEST_F(Planning, SuggestsOnlyWhatFits) {
  make_large();
  const std::pair<std::string, const char*> cases[] = {
      {"--hardware 4090 --ram 64G", "--ram"},
      {"--hardware 4090 --ram 105G --update async --batch-size 4", "--update exact"},
      {"--hardware 4090 --ram 105G --dtype fp32 --batch-size 4", "--dtype bf16"},
      {"--hardware 4090 --ram 85G --batch-size 4", "--moments bf16"},
      {"--hardware 4090 --ram 68G --batch-size 4 --optimizer adam", "--moments int8"},
      {"--hardware 4090 --ram 1T --max-length 131072", "--max-length"},
      {"--hardware 4090 --ram 1T --batch-size 64 --micro-batch-tokens 200000", "--micro-batch-tok"},
      {"--hardware 4090 --ram 1T --batch-size 64 --micro-batches 1", "--micro-batches"},
      {"--hardware 4090 --device-memory 1G", "--device-memory"},
      {"--hardware 4090 --ram 8G --device-memory 1G", "--ram"},
      {"--devices cpu --ram 8G", "--ram"}};
  for (const auto& [flags, expected] : cases) {
    const Json found = plan(flags);
    EXPECT_EQ(found["fits"], false) << flags;
    const auto changes = found["fits_with"].get<std::vector<std::string>>();
    EXPECT_THAT(changes, testing::Contains(HasSubstr(expected))) << flags;
    for (const std::string& change : changes) {
      const Json changed = plan((flags + ' ').append(change));
      EXPECT_EQ(changed["fits"], true) << flags << ' ' << change;
      EXPECT_LE(changed["host_bytes"], changed["host_limit"]);
      EXPECT_LE(changed["device_bytes"], changed["device_limit"]);
    }
  }
}

TEST_F(Planning, Fp16AccumulationSpeedsUpAllButTheWeightsGradientsOnGeForceCards) {
  make_large();
  const auto gain = [&](const std::string& card) {
    const std::string flags =
        "--dtype fp16 --max-length 256 --batch-size 4096 --ram 4T --link-rate 1000 --hardware " +
        card;
    return plan(flags + " --fp16-accumulation")["predicted_tokens_per_second"].get<double>() /
           plan(flags)["predicted_tokens_per_second"].get<double>();
  };
  // Of 3.6 passes over the weights, 2.6 take half the time. Memory-bound kernels, which take less
  // than another pass, gain nothing.
  EXPECT_THAT(gain("4090"), testing::AllOf(testing::Lt(3.6 / 2.3), testing::Gt(4.6 / 3.3)));
  EXPECT_EQ(gain("a100"), 1);
  EXPECT_THAT(run("plan", "--hardware 4090 --ram 100G --dtype fp16 --fp16-accumulation").out,
              HasSubstr("twice that with fp16 sums"));
}

TEST_F(Planning, SaysWhatIsLackingAndSuggestsNoMoreRamThanSpeedNeeds) {
  make_large();
  EXPECT_THAT(run("plan", "--hardware 4090 --ram 100M").out, HasSubstr("Rondo itself takes 768"));
  // A few such rows keep the device busy, so a round needs no more.
  const std::string flags = "--hardware 4090 --max-length 32768 --ram ";
  const Json least = plan(flags + "64G");
  const Json ample = plan(flags + "1T");
  EXPECT_GT(least["rounds"], 2);
  EXPECT_NEAR(least["predicted_tokens_per_second"].get<double>() /
                  ample["predicted_tokens_per_second"].get<double>(),
              1, 0.05);
}

TEST_F(Planning, SuggestsRamInWhichTrainingStarts) {
  const std::string flags = files() + "--devices cpu --steps 1 ";
  const Outcome outcome =
      run("train", flags + plan(flags + "--ram 1M")["fits_with"][0].get<std::string>());
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(run("train", flags + "--ram 1M").err, HasSubstr("every row has --max-length"));
}

TEST_F(Planning, DrawsAnUpdateThatIsAlwaysRunning) {
  make_large();
  const std::string text = run("plan", "--hardware 8xh100 --update async --ram-rate 10").out;
  const std::string track = text.substr(text.rfind("optimizer "), 90);
  EXPECT_LT(std::ranges::count(track, '.'), 20) << text;
}

TEST_F(Planning, SavesNoPlanOverAnotherFileOfTheRun) {
  const std::string trace = scratch_ / "trace.json";
  const std::string flags = files() + "--trace " + trace + " --save-plan ";
  for (const std::string& file : {trace, out_, out_ + "/run.json", out_ + "/model"}) {
    const Outcome outcome = run("train", flags + file);
    EXPECT_EQ(outcome.status, 2) << file;
    EXPECT_THAT(outcome.err, HasSubstr("--save-plan"));
  }
}

TEST_F(Planning, AddsTimeAndDiskForData) {
  const Json found = plan("--hardware 4090 --epochs 3 --save-dtype fp32" + files());
  const double tokens =
      3 * read_json_object(model_.path() / "expected.json")["tokens"].get<double>();
  EXPECT_NEAR(3600 * found["predicted_hours"].get<double>() *
                  found["predicted_tokens_per_second"].get<double>(),
              tokens, 1e-3);
  EXPECT_EQ(found["disk_bytes"], 4 * found["parameters"].get<int>());
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(Planning, SavesAPlanThatTrainingFollows) {
  const std::string file = scratch_ / "plan.json";
  const std::string flags = files() + "--devices cpu:0,1 --micro-batches 16 --steps 2 ";
  const Json tight = plan(flags + "--device-memory 1M --save-plan " + file);
  EXPECT_EQ(to_string(load_plan(file)), tight["stages"]);
  const Plan own = parse_plan("F 1, F 2-3, FB 4-5, B 3, B 1-2");
  save_plan(own, file);
  EXPECT_EQ(plan(flags + "--plan " + file)["stages"], to_string(own));
  const std::string used = out_ + "/plan.json";
  const Outcome trained =
      run("train", flags + "--eval-data " + data_ + " --plan " + file + " --save-plan " + used);
  ASSERT_EQ(trained.status, 0) << trained.err;
  EXPECT_EQ(load_plan(used), own);

  save_plan(parse_plan("F 1, FB 3-5, B 1-2"), file);
  for (const char* command : {"plan", "train"}) {
    const Outcome refused = run(command, (flags + "--plan ").append(file));
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, HasSubstr("no stage runs layer 2"));
  }
}

TEST_F(Planning, ForecastsThePeaksOfARun) {
  resize(256, 1024, 8, 2000);
  write_random_rows(data_, 4, 32, 32, 2000);
  for (const char* more :
       {"--devices cpu --device-memory 32M --dtype bf16", "--devices cpu:0,1,2 --update async"}) {
    const std::string flags = files() + "--from-scratch --steps 3 --micro-batches 4 " + more;
    const Json forecast = plan(flags);
    const Outcome outcome = run("train", flags + " --json");
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_NEAR(
        forecast["host_bytes"].get<double>() / static_cast<double>(outcome.peak_resident_bytes), 1,
        0.1)
        << more;
    EXPECT_NEAR(forecast["device_bytes"].get<double>() /
                    Json::parse(outcome.out)["device_bytes"].get<double>(),
                1, 0.1)
        << more;
  }
}

TEST_F(Planning, RunsALargeStepInRoundsWithTheSameBits) {
  resize(512, 16, 16, 300);
  model_.patch_config({{"num_attention_heads", 1}, {"head_dim", 16}});
  write_random_rows(data_, 64, 32, 32, 300);
  const std::string flags = files() + "--from-scratch --devices cpu --device-memory 4M " +
                            "--batch-size 64 --micro-batch-tokens 64 ";
  const Outcome whole = run("train", flags);
  ASSERT_EQ(whole.status, 0) << whole.err;
  const std::string bits = bits_of_run(out_);
  const std::int64_t ram = plan(flags)["host_bytes"].get<std::int64_t>() - (32 << 20);
  const Outcome in_rounds = run("train", flags + "--ram " + std::to_string(ram));
  ASSERT_EQ(in_rounds.status, 0) << in_rounds.err;
  EXPECT_THAT(in_rounds.err, HasSubstr("rounds of"));
  EXPECT_EQ(bits_of_run(out_), bits);
  EXPECT_GT(whole.peak_resident_bytes, ram);
  EXPECT_LE(in_rounds.peak_resident_bytes, ram);
}

TEST_F(Planning, RefusesBadFlags) {
  for (const char* flags :
       {"--hardware 8x4091", "--hardware 0x4090", "--hardware 99999999999x4090", "--hardware x",
        "--hardware 4090 --devices cpu", "--ram lots", "--ram-rate 0", "--link-rate nan",
        "--batch-size 0", "--batch-size 9000000000000000000", "--max-length 1000000000",
        "--data absent.jsonl"}) {
    const Outcome outcome = run("plan", flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.err, HasSubstr(words_of(flags)[0]));
  }
}

}  // namespace
}  // namespace rondo::test
