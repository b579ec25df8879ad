// The `rondo` program on the CPU, as a user runs it.

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr const char* kChatRow =
    R"({"messages": [{"role": "user", "content": "What is two and two?"}, {"role": "assistant", "content": "Four."}]})"
    "\n";

class Cli : public testing::Test {
 protected:
  Arguments train_command(const fs::path& out) const {
    return {"train", "--model", model_.path(), "--data", data_,
            "--out", out,       "--devices",   devices_};
  }
  Outcome train(const Arguments& more = {}) const { return run_rondo(train_command(out_) + more); }

  std::vector<Json> train_metrics(const Arguments& more) const {
    const Outcome outcome = train(more + Arguments{"--overwrite"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_json_lines(out_ / "metrics.jsonl");
  }

  std::string train_bits(const Arguments& more) const {
    train_metrics(more);
    return bits_of_run(out_);
  }

  void expect_refusal(const Arguments& more, const std::vector<std::string>& causes) const {
    const Outcome outcome = train(more);
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    for (const std::string& cause : causes) EXPECT_THAT(outcome.err, HasSubstr(cause));
    EXPECT_EQ(outcome.out, "");
    EXPECT_FALSE(fs::exists(out_));
  }

  // The cap that the refusal of a smaller one suggests.
  std::string least_memory(const Arguments& more) const {
    const std::string err = train(more + Arguments{"--overwrite", "--device-memory", "1K"}).err;
    const std::string flag = "fits with --device-memory ";
    const std::size_t start = err.find(flag);
    if (start == std::string::npos) throw Error("no suggestion in: " + err);
    return err.substr(start + flag.size(), err.find('.', start) - start - flag.size());
  }

  ModelCopy model_{"qwen3_yarn"};
  fs::path data_ = model_.path() / "train.jsonl";
  TempDir scratch_;
  fs::path out_ = scratch_ / "run";
  std::string devices_ = "cpu";
};

TEST_F(Cli, GivesTheSameBitsOnAnyDevicesMemoryAndThreads) {
  for (const char* dtype : {"fp32", "bf16"}) {
    const Arguments run = {"--dtype",
                           dtype,
                           "--epochs",
                           "2",
                           "--batch-size",
                           "12",
                           "--micro-batch-tokens",
                           "90",
                           "--lr",
                           "1e-3",
                           "--save-dtype",
                           "fp32"};
    devices_ = "cpu";
    const std::string expected = train_bits(run + Arguments{"--threads", "1"});
    const Arguments tight = {"--device-memory", least_memory(run)};
    EXPECT_EQ(train_bits(run + tight), expected);
    devices_ = "cpu:0,1,2";
    EXPECT_EQ(train_bits(run), expected);
    EXPECT_EQ(train_bits(run + tight + Arguments{"--threads", "7"}), expected);
    EXPECT_NE(train_bits(run + Arguments{"--seed", "1"}), expected);
  }
}

TEST_F(Cli, LearnsWithEachOptimizersDefaults) {
  std::set<double> losses;
  for (const char* name : {"adam", "AdamW", "sgd", "adafactor", "adagrad", "adadelta", "adamax",
                           "nadam", "radam", "rmsprop", "rprop", "asgd"}) {
    const std::vector<Json> steps = train_metrics(
        {"--optimizer", name, "--from-scratch", "--steps", "3", "--batch-size", "32"});
    ASSERT_EQ(steps.size(), 3) << name;
    EXPECT_LT(steps[2]["loss"], steps[0]["loss"]) << name;
    losses.insert(steps[2]["loss"].get<double>());
  }
  EXPECT_EQ(losses.size(), 12);
}

TEST_F(Cli, PassesOnTheOptimizersOptionsAndDecaysByDefaultOnlyIfDecoupled) {
  const Arguments run = {"--steps", "3", "--batch-size", "2", "--save-dtype", "fp32"};
  const auto settings = [&] { return read_json_object(out_ / "run.json")["settings"]; };
  const Arguments tuned = {"--beta1", "0.5", "--moments", "int8"};
  const std::string adamw = train_bits(run + tuned);
  EXPECT_EQ(train_bits(run + tuned +
                       Arguments{"--optimizer", "adam", "--optimizer-option",
                                 "decoupled_weight_decay=true"}),
            adamw);
  EXPECT_EQ(settings()["weight_decay"], 0.01);
  EXPECT_EQ(settings()["optimizer_options"]["moments"], "int8");
  EXPECT_NE(train_bits(run + Arguments{"--beta1", "0.5"}), adamw);

  const Outcome outcome = train(
      run + Arguments{"--overwrite", "--optimizer", "rmsprop", "--momentum", "0.5",
                      "--optimizer-option", "alpha=0.9", "--optimizer-option", "centered=true"});
  EXPECT_THAT(outcome.err, HasSubstr("alpha=0.9 eps=1e-08 momentum=0.5 centered=true"));
  EXPECT_EQ(settings()["weight_decay"], 0);
  EXPECT_EQ(settings()["optimizer_options"]["centered"], true);
  EXPECT_EQ(settings()["optimizer_options"]["alpha"], 0.9);
  train_metrics(run + Arguments{"--optimizer", "sgd", "--weight-decay", "0.01"});
  EXPECT_EQ(settings()["weight_decay"], 0.01);
}

TEST_F(Cli, RefusesOptionsThatTheOptimizerLacks) {
  expect_refusal({"--momentum", "0.9"}, {"AdamW has no option 'momentum'", "beta1"});
  expect_refusal({"--optimizer", "sgd", "--moments", "int8"}, {"SGD has no option 'moments'"});
  expect_refusal({"--moments", "fp8"}, {"moments is 'fp8'", "int8"});
  expect_refusal({"--beta2", "1"}, {"beta2 must be"});
  expect_refusal({"--optimizer-option", "amsgrad"}, {"NAME=VALUE"});
  expect_refusal({"--optimizer-option", "lr=1"}, {"--lr"});
  expect_refusal({"--optimizer", "rprop", "--weight-decay", "0.1"}, {"weight_decay"});
  expect_refusal({"--optimizer", "rprop", "--warmup-steps", "1"}, {"--warmup-steps"});
  for (const char* schedule : {"linear", "cosine"})
    expect_refusal({"--schedule", schedule, "--optimizer", "rprop"}, {"--schedule", "rprop"});
  for (const char* name : {"adam", "adamw"}) {
    expect_refusal({"--optimizer", name, "--moments", "int8", "--optimizer-option", "amsgrad=true"},
                   {"amsgrad does not go with int8"});
  }
  expect_refusal({"--weight-decay", "0.1", "--optimizer-option", "weight_decay=junk"},
                 {"both by --weight-decay"});
  expect_refusal({"--optimizer-option", "beta1=0.7", "--beta1", "0.5"}, {"both by --beta1"});
}

TEST_F(Cli, TracesEveryPassOnItsDevicesTrackWithoutChangingTheRun) {
  devices_ = "cpu:0,1,2";
  const Arguments run = {"--steps", "2", "--batch-size", "4", "--micro-batches", "4"};
  const Outcome outcome = train(run + Arguments{"--trace", out_ / "trace.json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;

  // The embedding, the blocks, the final norm and the loss.
  const int layers =
      read_json_object(model_.path() / "config.json").at("num_hidden_layers").get<int>() + 3;
  std::map<int, std::string> tracks;
  std::set<std::string> used_tracks;
  std::map<std::tuple<int, int, int>, double> backward_begins;  // by step, micro-batch and layer
  std::map<int, double> first_updates;
  for (const Json& event : parse_json(read_file(out_ / "trace.json"), "the trace")) {
    const Json& args = event.at("args");
    if (event.at("name") == "thread_name") tracks[event.at("tid")] = args.at("name");
    if (event.at("ph") != "X") continue;
    const std::string& track = tracks.at(event.at("tid"));
    const double begin = event.at("ts");
    used_tracks.insert(track);
    if (track == "optimizer") first_updates.try_emplace(args.at("step"), begin);
    if (event.at("cat") != "backward") continue;
    const std::tuple<int, int, int> pass(args.at("step"), args.at("micro_batch"), args.at("layer"));
    EXPECT_TRUE(backward_begins.try_emplace(pass, begin).second);
  }
  for (const char* track : {"cpu:0 compute", "cpu:1 compute", "cpu:2 compute", "cpu:0 weights up",
                            "host layers backward", "optimizer"}) {
    EXPECT_TRUE(used_tracks.contains(track)) << track;
  }
  ASSERT_EQ(backward_begins.size(), 2 * 4 * layers);
  for (const auto& [pass, begin] : backward_begins) {
    const auto [step, micro_batch, layer] = pass;
    EXPECT_LT(begin, layer == 0 ? first_updates.at(step)
                                : backward_begins.at({step, micro_batch, layer - 1}));
  }

  const std::string traced = bits_of_run(out_);
  EXPECT_EQ(train_bits(run), traced);
}

TEST_F(Cli, EvaluatesMappedWeightsToTheSameLossWithNoMemoryForThem) {
  const Arguments eval = {"eval", "--model",   model_.path(), "--data",
                          data_,  "--devices", "cpu",         "--json"};
  const Outcome mapped = run_rondo(eval + Arguments{"--map-weights", scratch_.path()});
  if (mapped.err.find("held in memory") != std::string::npos) GTEST_SKIP() << mapped.err;
  ASSERT_EQ(mapped.status, 0) << mapped.err;
  EXPECT_EQ(mapped.out, run_rondo(eval).out);
  EXPECT_THAT(mapped.err, testing::ContainsRegex("host memory: [^:]*: [0-9.]+ .iB activations"));
  EXPECT_EQ(run_rondo(eval + Arguments{"--map-weights", scratch_ / "absent"}).status, 2);
}

TEST_F(Cli, RefusesATraceThatCannotBeWrittenOrWouldDestroySomething) {
  expect_refusal({"--trace", scratch_ / "absent/t.json"}, {"absent/t.json", "cannot write"});
  expect_refusal({"--trace", data_}, {data_, "will not be overwritten"});
  expect_refusal({"--trace", out_ / "run.json"}, {"Choose another --trace"});
  expect_refusal({"--trace", out_}, {"Choose another --trace"});
  expect_refusal({"--host-memory", "fast"}, {"auto|pinned|registered|staged"});
}

TEST_F(Cli, FitsRowsOfAnyLengthInTheLeastMemoryThatItNames) {
  for (const int longest : {20, 150, 600}) {
    write_random_rows(data_, 60, 2, longest, 300);
    for (const char* batch_size : {"1", "6"}) {
      const Arguments run = {"--batch-size", batch_size, "--micro-batches", "3", "--dtype", "bf16"};
      EXPECT_FALSE(train_metrics(run + Arguments{"--device-memory", least_memory(run)}).empty());
    }
  }
}

TEST_F(Cli, ShrinksTheDefaultSplitToFitAndStoresIt) {
  const Outcome outcome = train({"--batch-size", "32", "--device-memory", "1M"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json run = read_json_object(out_ / "run.json");
  EXPECT_EQ(run["format_version"], 1);
  const std::string tokens = run["settings"]["micro_batch_tokens"].dump();
  EXPECT_THAT(outcome.err, HasSubstr("uses --micro-batch-tokens " + tokens));
  const std::string bits = bits_of_run(out_);
  EXPECT_EQ(train_bits({"--batch-size", "32", "--micro-batch-tokens", tokens}), bits);
}

TEST_F(Cli, TrainsAModelManyTimesTheDeviceInTheBytesAParameterThatItPromises) {
  write_random_rows(data_, 4, 30, 32, 300);
  const Arguments run = {"--batch-size",    "2",  "--micro-batches", "2", "--overwrite",
                         "--device-memory", "16M"};
  // The program, its libraries, and its threads' buffers.
  const std::int64_t constant = train(run).peak_resident_bytes + (16 << 20);

  model_.patch_config({{"hidden_size", 256},
                       {"intermediate_size", 1024},
                       {"num_hidden_layers", 40},
                       {"layer_types", nullptr}});
  ASSERT_EQ(train(run + Arguments{"--from-scratch"}).status, 0);
  fs::rename(out_ / "model/model.safetensors", model_.path() / "model.safetensors");
  const auto parameters =
      static_cast<std::int64_t>(fs::file_size(model_.path() / "model.safetensors") / 2);
  ASSERT_GT(2 * parameters, 4 * (16 << 20));
  constexpr std::int64_t kActivations = 42 * 64 * 256 * 4;
  for (const auto& [dtype, bytes] : {std::pair{"bf16", 14}, std::pair{"fp32", 16}}) {
    // A checkpoint takes no second copy.
    const char* save_every = bytes == 14 ? "2" : "0";
    const Outcome outcome = train(run + Arguments{"--dtype", dtype, "--save-every", save_every});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_LT(outcome.peak_resident_bytes,
              bytes * parameters + kActivations + (16 << 20) + constant);
    EXPECT_GT(outcome.peak_resident_bytes, bytes * parameters);
  }
}

TEST_F(Cli, TrainsOnEveryRowOnceAnEpochWithTheScheduleAsked) {
  const std::vector<Json> lines =
      train_metrics({"--epochs", "2", "--batch-size", "12", "--schedule", "linear", "--lr", "0.004",
                     "--warmup-steps", "2"});
  ASSERT_EQ(lines.size(), 6U);
  const double rates[] = {0, 0.002, 0.004, 0.003, 0.002, 0.001};
  std::int64_t tokens[2] = {};
  for (int i = 0; i < 6; ++i) {
    EXPECT_DOUBLE_EQ(lines[i]["lr"], rates[i]);
    EXPECT_GT(lines[i]["tokens_per_second"], 0);
    tokens[i / 3] += lines[i]["tokens"].get<std::int64_t>();
  }
  EXPECT_THAT(tokens,
              testing::Each(
                  read_json_object(model_.path() / "expected.json")["tokens"].get<std::int64_t>()));
  EXPECT_NE(lines[0]["tokens"], lines[3]["tokens"]);  // each epoch has its own order
}

TEST_F(Cli, ExportsWhatItEvaluated) {
  write_file(data_, std::string(kChatRow) + R"({"text": "Two and two are four."})");
  const Outcome trained = train(
      {"--steps", "5", "--lr", "1e-2", "--eval-data", data_, "--save-dtype", "fp32", "--json"});
  ASSERT_EQ(trained.status, 0) << trained.err;
  EXPECT_THAT(trained.err,
              testing::ContainsRegex("step 5/5  loss [0-9.]+  [0-9.,]+ tokens/s  0s left"));
  const Json result = Json::parse(trained.out);
  EXPECT_LT(result["eval_loss"], result["initial_eval_loss"]);
  const Outcome evaluated = run_rondo(
      {"eval", "--model", result["model"], "--data", data_, "--devices", "cpu", "--json"});
  EXPECT_EQ(Json::parse(evaluated.out)["loss"], result["eval_loss"]);
}

TEST_F(Cli, TokenizesRowsAsTheyAreTrainedOn) {
  write_file(data_, kChatRow);
  const Arguments tokenize = {"tokenize", "--model", model_.path()};
  EXPECT_THAT(run_rondo(tokenize + Arguments{"--data", data_, "--show"}).out,
              HasSubstr("assistant\n\x1b[32mFour.<|im_end|>\x1b[0m\n"));
  const std::string row = run_rondo(tokenize + Arguments{"--data", data_}).out;
  Json answer = Json::array();
  const Json parsed = Json::parse(row);
  for (const Json& label : parsed["labels"]) {
    if (label != -100) answer.push_back(label);
  }
  EXPECT_EQ(
      Json::parse(run_rondo(tokenize + Arguments{"--text", "Four.<|im_end|>"}).out)["input_ids"],
      answer);
  const std::string bits = train_bits({});
  write_file(data_, row);
  EXPECT_EQ(train_bits({}), bits);
}

TEST_F(Cli, PassesOverRowsAndBatchesWithNoLabel) {
  const std::string good = "{\"input_ids\": [5, 6, 7, 8]}\n";
  const std::string empty =
      "{\"input_ids\": [1, 2], \"labels\": [1, -100]}\n{\"input_ids\": [9]}\n";
  write_file(data_, good);
  const double loss = train_metrics({})[0]["loss"];
  write_file(data_, empty + good + empty);
  for (const char* batch_size : {"1", "5"}) {
    const std::vector<Json> lines =
        train_metrics({"--batch-size", batch_size, "--micro-batches", "5"});
    ASSERT_EQ(lines.size(), 1U);
    EXPECT_EQ(lines[0]["loss"], loss);
    EXPECT_GT(lines[0]["grad_norm"], 0);
  }
}

TEST_F(Cli, LeavesThePaddingRowOfAnUntiedEmbeddingAlone) {
  const ModelCopy untied("qwen2_linear");
  untied.patch_config({{"pad_token_id", 6}});
  write_file(data_, R"({"input_ids": [5, 6, 7, 8]})");
  ASSERT_EQ(run_rondo({"train", "--model", untied.path(), "--data", data_, "--out", out_, "--lr",
                       "0.1", "--weight-decay", "0"})
                .status,
            0);
  const auto row = [](const fs::path& folder, std::int64_t id) {
    const Tensor table = read_tensors(folder)["model.embed_tokens.weight"].to(DType::fp32);
    const std::span<float> values =
        table.elements<float>().subspan(id * table.size(1), table.size(1));
    return std::vector(values.begin(), values.end());
  };
  EXPECT_EQ(row(out_ / "model", 6), row(untied.path(), 6));
  EXPECT_NE(row(out_ / "model", 5), row(untied.path(), 5));
}

TEST_F(Cli, StopsWithTheWeightsIntactWhenGradientsAreNotFinite) {
  model_.change_weights([](ModelCopy::Tensors& all) {
    Tensor& norm = all["model.norm.weight"];
    norm = norm.to(DType::fp32);
    norm.elements<float>()[0] = INFINITY;
  });
  const Outcome outcome = train({"--steps", "100"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("stopped at step 5"));
  EXPECT_EQ(read_json_lines(out_ / "metrics.jsonl").back()["skipped"], true);
  const std::string name = "model.layers.0.mlp.up_proj.weight";
  const Tensor saved = read_tensors(out_ / "model.stopped")[name].to(DType::fp32);
  const Tensor source = read_tensors(model_.path())[name].to(DType::fp32);
  EXPECT_TRUE(std::ranges::equal(saved.elements<float>(), source.elements<float>()));
}

TEST_F(Cli, TakesFp16AccumulationInEveryCommandAndWarnsOnTheCpu) {
  const Arguments model = {"--model",      model_.path(),  "--devices",
                           "cpu",          "--batch-size", "2",
                           "--max-length", "16",           "--fp16-accumulation"};
  const Arguments commands[] = {
      {"train", "--data", data_, "--out", out_, "--steps", "2", "--loss-scale", "8"},
      {"eval", "--data", data_},
      {"bench", "--steps", "1", "--warmup", "1"},
      {"plan"}};
  for (const Arguments& command : commands) {
    const Outcome refused = run_rondo(command + model);
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, HasSubstr("needs --dtype fp16"));
    const Outcome outcome = run_rondo(command + model + Arguments{"--dtype", "fp16"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("warning: fp16 accumulation has no effect on CPU"));
    EXPECT_EQ(outcome.err.find("no effect"), outcome.err.rfind("no effect"));
  }
  const Json run = read_json_object(out_ / "run.json");
  EXPECT_EQ(run["format_version"], 1);
  EXPECT_EQ(run["settings"]["fp16_accumulation"], true);
}

TEST_F(Cli, LetsTheLossScaleFindItsLevelQuietly) {
  for (const char* update : {"exact", "async"}) {
    const Arguments run = {"--dtype", "fp16",         "--update", update,       "--batch-size",
                           "2",       "--loss-scale", "33554432", "--overwrite"};
    const Outcome outcome =
        train(run + Arguments{"--steps", "24", "--lr", "1e-5", "--save-dtype", "fp32"});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, testing::Not(HasSubstr("warning")));
    const std::vector<Json> lines = read_json_lines(out_ / "metrics.jsonl");
    EXPECT_EQ(lines[0]["loss_scale"], 1 << 25);
    EXPECT_TRUE(lines[5].contains("skipped"));
    EXPECT_FALSE(lines.back().contains("skipped"));
    // Updates so small survive only in the fp32 master.
    const Tensor saved = read_tensors(out_ / "model")["model.norm.weight"];
    const Tensor rounded = saved.to(DType::fp16).to(DType::fp32);
    EXPECT_FALSE(std::ranges::equal(saved.elements<float>(), rounded.elements<float>()));

    const Outcome too_short = train(run + Arguments{"--steps", "2"});
    EXPECT_EQ(too_short.status, 1);
    EXPECT_THAT(too_short.err, HasSubstr("no step was applied"));
  }
}

TEST_F(Cli, StopsInFp16WhenNoLossScaleHelps) {
  // The last block's output is so small, and the norm after it so steep, that the loss is finite
  // and its gradient is not.
  model_.patch_config({{"rms_norm_eps", 1e-30}});
  model_.change_weights([](ModelCopy::Tensors& all) {
    for (auto& [name, tensor] : all) {
      if (name.find("norm") == std::string::npos)
        tensor = Tensor::zeros(tensor.shape(), DType::fp32);
    }
    for (float& value : all["model.embed_tokens.weight"].elements<float>().first(64)) value = 1;
  });
  write_file(data_, R"({"input_ids": [5, 6, 7, 8]})");
  const Outcome outcome = train({"--dtype", "fp16", "--steps", "100"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("stopped at step 21"));  // 16 halvings, then five failures
}

TEST_F(Cli, ExportsTheOneUpdateOfAnAsyncRun) {
  const Arguments run = {"--steps", "1", "--lr", "1e-2", "--save-dtype", "fp32"};
  const std::string expected = train_bits(run);
  EXPECT_EQ(train_bits(run + Arguments{"--update", "async"}), expected);
  EXPECT_NE(train_bits(run + Arguments{"--update", "async", "--lr", "0"}), expected);
}

TEST_F(Cli, LogsOneStepsTimingsAndChangesNoBit) {
  const Arguments run = {"--steps", "12", "--batch-size", "2", "--update", "async", "--overwrite"};
  const std::string expected = train_bits(run);
  const std::string log = train(run + Arguments{"--timings"}).err;
  EXPECT_EQ(bits_of_run(out_), expected);
  EXPECT_THAT(log, testing::ContainsRegex("timings of step 10:\n.*backward"));
  EXPECT_EQ(log.find("timings of"), log.rfind("timings of"));
}

TEST_F(Cli, KeepsTheOlderModelWhenARunDiverges) {
  train_metrics({});
  const std::string weights = read_file(out_ / "model/model.safetensors");
  const Outcome outcome =
      train({"--overwrite", "--steps", "3", "--lr", "1e30", "--warmup-steps", "0"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("minus sign"));
  EXPECT_TRUE(read_file(out_ / "model/model.safetensors") == weights);
}

TEST_F(Cli, NeverOverwritesWhatIsNotARun) {
  fs::create_directories(out_ / "model");
  write_file(out_ / "model/net.py", "mine");
  EXPECT_EQ(train({"--overwrite"}).status, 2);
  EXPECT_EQ(read_file(out_ / "model/net.py"), "mine");
}

TEST_F(Cli, NeverOverwritesARunUnasked) {
  const std::string bits = train_bits({"--lr", "1e-2"});
  write_file(out_ / "notes.txt", "mine");
  const Outcome refused = train();
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("--overwrite"));
  EXPECT_EQ(train({"--overwrite", "--device-memory", "1K"}).status, 2);
  EXPECT_EQ(bits_of_run(out_), bits);

  // A save that fails names its file, and leaves the older model.
  const std::string weights = read_file(out_ / "model/model.safetensors");
  const Outcome failed =
      run_rondo(train_command(out_) + Arguments{"--overwrite"}, {"prlimit", "--fsize=20000"});
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.err, HasSubstr("model.safetensors"));
  EXPECT_TRUE(read_file(out_ / "model/model.safetensors") == weights);

  EXPECT_NE(train_bits({}), bits);
  EXPECT_EQ(read_file(out_ / "notes.txt"), "mine");
  EXPECT_FALSE(fs::exists(out_ / "model.partial"));
}

TEST_F(Cli, RefusesBadDataBeforeTraining) {
  expect_refusal({"--eval-data", scratch_ / "absent.jsonl"}, {"absent.jsonl", "no such file"});
  write_file(data_, std::string(kChatRow) + "{\"messages\": [\n");
  expect_refusal({}, {"train.jsonl", "2", "JSON"});
  write_file(data_, R"({"input_ids": [1, 99999]})");
  expect_refusal({}, {"train.jsonl", "99999"});
  write_file(data_, kChatRow);
  expect_refusal({"--max-length", "4"}, {"--max-length 4"});
  write_file(data_, R"({"input_ids": [1, 2], "labels": [-100, -100]})");
  expect_refusal({}, {"no label tokens"});
  fs::remove(data_);
  expect_refusal({}, {"train.jsonl", "no such file"});
}

TEST_F(Cli, RefusesABadModelBeforeTraining) {
  expect_refusal({"--device-memory", "64K"}, {"layer", "too large", "--device-memory"});
  const fs::path weights = model_.path() / "model.safetensors";
  fs::resize_file(weights, fs::file_size(weights) - 1);
  expect_refusal({}, {"model.safetensors"});
  model_.patch_config({{"hidden_size", 1 << 20}, {"intermediate_size", 1 << 20}});
  expect_refusal({"--from-scratch"}, {"of host memory", "is available"});
  model_.patch_config({{"hidden_act", "relu"}});
  expect_refusal({}, {"config.json", "hidden_act"});
  model_.patch_config({{"model_type", "gpt2"}});
  expect_refusal({}, {"config.json", "gpt2"});
  fs::remove(model_.path() / "config.json");
  expect_refusal({}, {"config.json"});
}

TEST_F(Cli, RefusesBadFlags) {
  const std::vector<Arguments> cases = {{"--steps", "0"},
                                        {"--steps", "1.5"},
                                        {"--steps", "1", "--epochs", "1"},
                                        {"--epochs", "nan"},
                                        {"--lr", "-1"},
                                        {"--lr", "fast"},
                                        {"--seed", "-1"},
                                        {"--batch-size", "0"},
                                        {"--max-length", "1"},
                                        {"--micro-batches", "0"},
                                        {"--micro-batches", "2", "--micro-batch-tokens", "9"},
                                        {"--device-memory", "8X"},
                                        {"--device-memory", "0"},
                                        {"--schedule", "steep"},
                                        {"--optimizer", "lion"},
                                        {"--clip-norm", "-1"},
                                        {"--update", "late"},
                                        {"--loss-scale", "8"},
                                        {"--fp16-accumulation"},
                                        {"--fp16-accumulation", "--dtype", "bf16"},
                                        {"--loss-scale", "nan", "--dtype", "fp16"},
                                        {"--plan", scratch_ / "absent.json"},
                                        {"--save-plan", data_},
                                        {"--save-plan", scratch_ / "absent/plan.json"},
                                        {"--threads", "-2"},
                                        {"--data", data_},
                                        {"--data", data_.string() + "*:0"},
                                        {"--save-every", "-1"},
                                        {"--save-minutes", "nan"},
                                        {"--keep", "0"},
                                        {"--keep-best"},
                                        {"--eval-every", "2"},
                                        {"--eval-fraction", "1"},
                                        {"--eval-fraction", "0.1", "--eval-data", data_},
                                        {"--allow-changes"},
                                        {"--column", "text"},
                                        {"--chat-template", scratch_ / "absent.jinja"},
                                        {"--split-turns", "--train-on", "all"},
                                        {"--no-such-flag"}};
  for (const Arguments& flags : cases) expect_refusal(flags, {flags[0]});
  EXPECT_EQ(run_rondo({}).status, 2);
  EXPECT_THAT(run_rondo({"train", "--help"}).out, HasSubstr("Example: rondo train"));
}

}  // namespace
}  // namespace rondo::test
