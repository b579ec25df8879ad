// Checkpoints: a run that is stopped or killed goes on as if it had not been.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <chrono>
#include <random>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/small_run.h"
#include "rondo/tools/train/set_flag.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Flags = std::map<std::string, std::string>;

void flip_a_bit(const fs::path& file, std::size_t from_end) {
  std::string bytes = read_file(file);
  bytes[bytes.size() - from_end] ^= 1;
  write_file(file, bytes);
}

class Runs : public SmallRun {
 protected:
  /// Through the library, until it has reported that step. One more may be under way then.
  TrainResult train_until(std::int64_t last, Flags flags) const {
    flags.insert({{"data", data_},
                  {"out", out_},
                  {"batch-size", "2"},
                  {"lr", "1e-2"},
                  {"steps", "15"},
                  {"devices", "cpu"},
                  {"resume", "true"},
                  {"save-dtype", "fp32"}});
    TrainOptions options{.job = {.model = model_}};
    for (const auto& [name, value] : flags) set_flag(options, name, value);
    std::int64_t reported = 0;
    options.on_step = [&](const StepReport& report) { reported = report.step; };
    options.job.should_stop = [&] { return reported >= last; };
    return train(options);
  }

  void expect_no_trace_of_stops(Flags flags) const {
    train_until(INT64_MAX, flags);
    const std::string expected = course_of(out_);
    fs::remove_all(out_);
    for (const std::int64_t step : {4, 6, 9}) {
      const TrainResult result = train_until(step, flags);
      EXPECT_TRUE(result.cancelled);
      EXPECT_EQ(result.checkpoint, checkpoint(result.steps));
      flags["devices"] = step == 4 ? "cpu:0,1,2" : "cpu:0,1";
    }
    const TrainResult result = train_until(INT64_MAX, flags);
    EXPECT_GE(result.resumed_from, 9);
    EXPECT_EQ(course_of(out_), expected) << Json(flags);
    EXPECT_FALSE(fs::exists(out_ / "model.stopped"));
    fs::remove_all(out_);
  }

  fs::path checkpoint(std::int64_t step) const {
    return out_ / fmt::format("checkpoints/step-{}", step);
  }
  std::set<std::string> checkpoints() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(out_ / "checkpoints"))
      names.insert(entry.path().filename().string().substr(5));
    return names;
  }
};

TEST_F(Runs, GoOnFromAStopInEveryDtypeAndUpdateMode) {
  for (const char* dtype : {"fp32", "bf16", "fp16"}) {
    for (const char* update : {"exact", "async"}) {
      expect_no_trace_of_stops({{"dtype", dtype}, {"update", update}});
      expect_no_trace_of_stops({{"dtype", dtype},
                                {"update", update},
                                {"eval-fraction", "0.2"},
                                {"eval-every", "3"},
                                {"micro-batches", "2"}});
    }
  }
}

TEST_F(Runs, GoOnFromAStopWhileTheLossScaleFalls) {
  for (const char* update : {"exact", "async"})
    expect_no_trace_of_stops(
        {{"dtype", "fp16"}, {"update", update}, {"loss-scale", "16777216"}, {"steps", "30"}});
}

TEST_F(Runs, GoOnFromAStopWithEveryOptimizer) {
  for (const char* name : {"adam", "adafactor", "adagrad", "adadelta", "adamax", "nadam", "radam",
                           "rmsprop", "rprop", "asgd"}) {
    expect_no_trace_of_stops({{"optimizer", name}, {"dtype", "bf16"}});
  }
  expect_no_trace_of_stops({{"optimizer", "sgd"}, {"momentum", "0.9"}});
  for (const char* moments : {"bf16", "int8"}) expect_no_trace_of_stops({{"moments", moments}});
}

TEST_F(Runs, GoOnFromAStopInMixedDataAndInImages) {
  write_random_rows(scratch_ / "more.jsonl", 7, 3, 5, 32);
  expect_no_trace_of_stops({{"more-data", scratch_ / "more.jsonl:0.4"}});
  if (!RONDO_IMAGES) GTEST_SKIP() << "RONDO_IMAGES is off";
  model_ = fixtures_dir() / "layers/small_resnet";
  data_ = fixtures_dir() / "images/idx";
  for (const char* update : {"exact", "async"})
    expect_no_trace_of_stops({{"batch-size", "3"}, {"update", update}, {"eval-fraction", "0.2"}});
  train_until(INT64_MAX, {{"save-every", "15"}});
  export_checkpoint({out_, scratch_ / "export"});
  EXPECT_EQ(
      evaluate({.model = scratch_ / "export", .data = data_, .runtime = {.devices = "cpu"}}).loss,
      evaluate({.model = out_ / "model", .data = data_, .runtime = {.devices = "cpu"}}).loss);
}

TEST_F(Runs, KeepUpdatesTooSmallForBf16AcrossResumes) {
  const Flags flags = {
      {"dtype", "bf16"}, {"lr", "1e-5"}, {"steps", "1000"}, {"schedule", "constant"}};
  const auto movement = [&] {
    const Tensor norm = read_tensors(out_ / "model")["model.norm.weight"];
    fs::remove_all(out_);
    double sum = 0;
    for (const float weight : norm.elements<float>()) sum += std::abs(weight - 1);
    return sum / static_cast<double>(norm.numel());
  };
  for (std::int64_t step = 100; step <= 1000; step += 100) train_until(step, flags);
  const double in_bf16 = movement();
  Flags wide = flags;
  wide["dtype"] = "fp32";
  train_until(INT64_MAX, wide);
  const double in_fp32 = movement();
  EXPECT_GT(in_fp32, 1e-3);
  EXPECT_NEAR(in_bf16, in_fp32, 0.05 * in_fp32);
}

TEST_F(Runs, SurviveAHundredKillsAtRandomMoments) {
  std::mt19937 random(0);
  const fs::path held_out = data_.parent_path() / "held_out.jsonl";
  write_random_rows(held_out, 4, 4, 12, 32);
  for (const char* update : {"exact", "async"}) {
    const Arguments flags = {"--update",     update, "--dtype",     "bf16",
                             "--save-dtype", "fp32", "--eval-data", held_out,
                             "--eval-every", "4",    "--resume"};
    const Arguments saving = flags + Arguments{"--save-every", "2", "--keep", "1"};
    const std::string expected = unbroken(flags);
    const auto began = std::chrono::steady_clock::now();
    EXPECT_EQ(unbroken(saving), expected);
    const std::chrono::duration<double> whole = std::chrono::steady_clock::now() - began;
    int resumed = 0;
    for (int killed = 0; killed < 50; fs::remove_all(out_)) {
      const double seconds = std::uniform_real_distribution(0.001, whole.count())(random);
      if (run(saving, {"timeout", "-s", "KILL", fmt::format("{:.4f}", seconds)}).status == 0)
        continue;
      ++killed;
      const std::string log = succeed(saving).err;
      ASSERT_THAT(log, Not(HasSubstr("warning")));
      ASSERT_EQ(course_of(out_), expected) << update << " after " << seconds << " s\n" << log;
      resumed += log.find("resuming from") != std::string::npos ? 1 : 0;
    }
    EXPECT_GT(resumed, 0);
    RecordProperty(update, resumed);
  }
}

TEST_F(Runs, SaveAtASignalAndKeepOthersOutOfTheirFolder) {
  const Arguments endless = {"--steps", "100000000", "--schedule", "constant", "--resume"};
  for (const auto& [signal, status] : {std::pair("INT", 130), std::pair("TERM", 143)}) {
    const std::string script = fmt::format(
        R"("$@" & until [ -s "$0" ]; do sleep 0.01; done; "$@" --overwrite; kill -{} $!; wait $!)",
        signal);
    const Outcome outcome =
        run(endless + Arguments{"--json"}, {"bash", "-c", script, out_ / "metrics.jsonl"});
    EXPECT_EQ(outcome.status, status) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("is in use by another run"));
    const Json result = Json::parse(outcome.out);
    EXPECT_EQ(result.at("stopped"), true);
    EXPECT_EQ(result.at("checkpoint"), checkpoint(result.at("steps")).string());
    const Arguments longer =
        endless + Arguments{"--steps", std::to_string(result["steps"].get<int>() + 3)};
    EXPECT_THAT(succeed(longer).err, HasSubstr("--steps was 100000000"));
    const std::string course = course_of(out_);
    fs::remove_all(out_);
    EXPECT_EQ(unbroken(longer), course);
  }
}

TEST_F(Runs, ExitAtASecondSignal) {
  data_ = scratch_ / "pipe";  // which it waits on for ever
  const Outcome outcome = run(
      {}, {"bash", "-c",
           R"(mkfifo "$0"; "$@" & exec 3>"$0"; while kill -TERM $!; do sleep 0.1; done; wait $!)",
           data_});
  EXPECT_EQ(outcome.status, 143);
  EXPECT_THAT(outcome.err, HasSubstr("a second signal exits at once"));
}

TEST_F(Runs, KeepTheCheckpointsThatWereAskedFor) {
  succeed({});
  EXPECT_FALSE(fs::exists(out_ / "checkpoints"));
  succeed({"--overwrite", "--save-every", "4"});
  EXPECT_THAT(checkpoints(), ElementsAre("12", "15", "4", "8"));
  succeed({"--overwrite", "--save-every", "4", "--keep", "2"});
  EXPECT_THAT(checkpoints(), ElementsAre("12", "15"));
  succeed({"--overwrite", "--save-minutes", "1e-9"});
  EXPECT_EQ(checkpoints().size(), 2);
  EXPECT_EQ(read_json_object(checkpoint(15) / "checkpoint.json")["reason"], "time");

  // It learns ten rows by heart, so its loss on others soon rises.
  write_file(scratch_ / "other.jsonl", R"({"input_ids": [9, 8, 7, 6, 5, 4, 3, 2, 1]})");
  succeed({"--overwrite", "--eval-data", scratch_ / "other.jsonl", "--eval-every", "2", "--steps",
           "40", "--keep", "1", "--keep-best"});
  std::map<double, std::int64_t> steps;
  for (const Json& line : read_json_lines(out_ / "metrics.jsonl")) {
    if (line.contains("eval_loss") && line["step"] > 0) steps[line["eval_loss"]] = line["step"];
  }
  ASSERT_EQ(steps.size(), 20);
  const auto [loss, best] = *steps.begin();
  ASSERT_LT(best, 40);
  EXPECT_EQ(checkpoints(), (std::set<std::string>{std::to_string(best), "40"}));
  EXPECT_EQ(export_checkpoint(
                {.run = out_, .out = scratch_ / "best", .best = true, .save_dtype = DType::fp32}),
            best);
  EXPECT_EQ(evaluate({.model = scratch_ / "best",
                      .data = scratch_ / "other.jsonl",
                      .runtime = {.devices = "cpu"}})
                .loss,
            loss);
}

TEST_F(Runs, ExportWhatARunThatEndedThereWouldSave) {
  model_ = fixtures_dir() / "models/qwen3_yarn";
  for (const char* dtype : {"bf16", "fp16", "fp32"}) {
    const Arguments flags = {"--dtype",    dtype,      "--update",   "async",
                             "--schedule", "constant", "--overwrite"};
    succeed(flags + Arguments{"--save-every", "6"});
    const Arguments export_six = {"export", out_, "--step", "6", "--out", scratch_ / dtype};
    ASSERT_EQ(run_rondo(export_six).status, 0);
    EXPECT_THAT(refusal(export_six), HasSubstr("--overwrite"));
    EXPECT_EQ(run_rondo(export_six + Arguments{"--overwrite"}).status, 0);
    EXPECT_THAT(refusal({"export", out_, "--step", "7", "--out", scratch_ / "none"}),
                HasSubstr("6, 12, 15"));
    EXPECT_THAT(refusal({"export", out_, "--out", checkpoint(6), "--overwrite"}),
                HasSubstr("is a checkpoint"));
    succeed(flags + Arguments{"--steps", "6"});
    for (const auto& entry : fs::directory_iterator(out_ / "model"))
      EXPECT_TRUE(read_file(scratch_ / dtype / entry.path().filename()) == read_file(entry))
          << entry;
  }
  EXPECT_THAT(refusal({"export", out_, "--out", scratch_ / "none"}),
              HasSubstr("has no checkpoint"));
}

TEST_F(Runs, FallBackFromACheckpointThatIsDamagedAnywhere) {
  const Arguments flags = {"--save-every", "10",           "--resume", "--update",
                           "async",        "--save-dtype", "fp32"};
  succeed(flags);
  const std::string expected = course_of(out_);
  for (const char* name :
       {"model.safetensors", "optimizer.safetensors", "config.json", "checkpoint.json"}) {
    const fs::path file = checkpoint(15) / name;
    const std::function<void()> harms[] = {[&] { flip_a_bit(file, 9); },
                                           [&] { fs::resize_file(file, fs::file_size(file) / 2); },
                                           [&] { fs::remove(file); }};
    for (const auto& harm : harms) {
      harm();
      EXPECT_THAT(succeed(flags).err,
                  AllOf(HasSubstr("warning: " + file.string()), HasSubstr("step 10 is used")));
      EXPECT_EQ(course_of(out_), expected);
    }
  }
  for (const int step : {10, 15}) flip_a_bit(checkpoint(step) / "model.safetensors", 1);
  EXPECT_THAT(refusal(command(flags)), HasSubstr("is whole"));
  EXPECT_THAT(refusal({"export", out_, "--out", scratch_ / "export"}), HasSubstr("damaged"));
  EXPECT_THAT(checkpoints(), ElementsAre("10", "15", "15.damaged"));
  EXPECT_EQ(course_of(out_), expected);
}

TEST_F(Runs, TrainOnWhenASaveFailsAndKeepTheCheckpointBefore) {
  const Arguments flags = {"--save-every", "3",          "--keep",  "1",
                           "--resume",     "--schedule", "constant"};
  const std::string expected = unbroken(flags);
  succeed(flags + Arguments{"--steps", "6"});
  const std::string limit =
      std::to_string(fs::file_size(checkpoint(6) / "optimizer.safetensors") - 1);
  const Outcome limited = run(flags, {"prlimit", "--fsize=" + limit});
  EXPECT_EQ(limited.status, 0);
  EXPECT_THAT(limited.err, AllOf(HasSubstr("step-9.partial/optimizer.safetensors"),
                                 HasSubstr("The checkpoint of step 6 stays")));
  EXPECT_THAT(checkpoints(), ElementsAre("6"));
  EXPECT_EQ(course_of(out_), expected);
  const Outcome failed = run(flags, {"prlimit", "--fsize=5000"});
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.err, HasSubstr("--resume goes on from " + checkpoint(6).string()));
  succeed(flags);
  EXPECT_EQ(course_of(out_), expected);
}

TEST_F(Runs, CheckTheDiskBeforeTheyStart) {
  const ModelCopy large("qwen3_yarn");
  model_ = large.path();
  EXPECT_THAT(refusal(command({"--steps", "1000000000000", "--save-every", "1"})),
              AllOf(HasSubstr("free"), HasSubstr("add --keep")));
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(Runs, RefuseToResumeAsAnotherRunAndSayHow) {
  const ModelCopy copy("qwen3_yarn");
  model_ = copy.path();
  succeed({"--save-every", "5"});
  const std::string course = course_of(out_);
  const auto resuming = [&](const Arguments& more) {
    return refusal(command(more + Arguments{"--resume"}));
  };
  EXPECT_THAT(refusal(command({})), HasSubstr("--resume"));
  EXPECT_THAT(resuming({"--lr", "0.5", "--seed", "3"}),
              AllOf(HasSubstr("--seed was 0, and is 3; --lr was 0.01, and is 0.5"),
                    HasSubstr("--allow-changes")));
  EXPECT_THAT(resuming({"--max-length", "5"}),
              HasSubstr("on other data: --max-length was 128, and is 5"));
  EXPECT_THAT(resuming({"--dtype", "bf16", "--allow-changes"}),
              HasSubstr("--dtype was fp32, and is bf16"));
  EXPECT_THAT(resuming({"--moments", "int8", "--allow-changes"}),
              HasSubstr("optimizer.safetensors"));
  EXPECT_THAT(resuming({"--steps", "14"}), HasSubstr("past this run's last step"));
  const std::string rows = read_file(data_);
  write_file(data_, rows + R"({"input_ids": [1, 2]})");
  EXPECT_THAT(resuming({}), HasSubstr("its rows was 10, and is 11"));
  write_file(data_, rows);
  copy.patch_config({{"rms_norm_eps", 0.5}});
  EXPECT_THAT(resuming({}),
              HasSubstr("another model: its config.json rms_norm_eps was 1e-06, and is 0.5"));
  copy.patch_config({{"rms_norm_eps", 1e-6}});
  flip_a_bit(model_ / "model.safetensors", 2);
  EXPECT_THAT(resuming({}), HasSubstr("another model: the checksum of its first weights"));
  EXPECT_EQ(course_of(out_), course);

  // Names do not matter.
  model_ = fixtures_dir() / "models/qwen3_yarn";
  fs::rename(data_, scratch_ / "moved.jsonl");
  data_ = scratch_ / "moved.jsonl";
  EXPECT_THAT(succeed({"--resume"}).err, Not(HasSubstr("warning")));
  EXPECT_EQ(course_of(out_), course);
  succeed(
      {"--resume", "--allow-changes", "--steps", "16", "--schedule", "constant", "--lr", "0.25"});
  EXPECT_EQ(read_json_lines(out_ / "metrics.jsonl").at(15)["lr"], 0.25);

  fs::remove_all(out_ / "checkpoints");
  EXPECT_THAT(resuming({}), HasSubstr("replace that model"));
}

TEST_F(Runs, DoNotStartOverOnAModelThatOtherDataMade) {
  succeed({});
  const std::string course = course_of(out_);
  EXPECT_THAT(refusal(command({"--resume", "--devices", "cpu", "--eval-fraction", "0.2"})),
              HasSubstr("`eval_fraction` was not set"));
  write_random_rows(data_, 11, 4, 12, 32);
  EXPECT_THAT(refusal(command({"--resume", "--devices", "cpu"})), HasSubstr("data has changed"));
  EXPECT_EQ(course_of(out_), course);
}

TEST_F(Runs, KeepAWarmUpOfNoStepsWhenExtended) {
  succeed({"--save-every", "15"});
  succeed({"--resume", "--steps", "100"});
}

TEST_F(Runs, CompareOnlyLossesOnTheSameData) {
  const Arguments flags = {"--eval-every", "5", "--keep-best", "--resume", "--eval-data"};
  EXPECT_THAT(succeed(flags + Arguments{data_}).err, HasSubstr("not a held-out one"));
  write_file(scratch_ / "other.jsonl", R"({"input_ids": [5, 5, 9, 1, 30, 2, 2, 7]})");
  EXPECT_THAT(succeed(flags + Arguments{scratch_ / "other.jsonl", "--steps", "30"}).err,
              HasSubstr("--keep-best starts afresh"));
  EXPECT_GT(export_checkpoint({.run = out_, .out = scratch_ / "best", .best = true}), 15);
}

TEST_F(Runs, KeepTheirHubCommitUnlessAnotherIsAskedFor) {
  const fs::path cache = scratch_ / "hub/models--me--tiny";
  for (const char digit : {'a', 'b'}) {
    fs::create_directories(cache / "snapshots");
    fs::copy(fixtures_dir() / "models/qwen3_yarn", cache / "snapshots" / std::string(40, digit));
  }
  flip_a_bit(cache / "snapshots" / std::string(40, 'b') / "model.safetensors", 2);
  fs::create_directories(cache / "refs");
  const auto run_of = [&](const std::string& revision, char commit) {
    write_file(cache / "refs/v1", std::string(40, commit));
    model_ = "me/tiny@" + revision;
    return run({"--save-every", "5", "--resume"},
               {"env", "HF_HUB_OFFLINE=1", "HF_HUB_CACHE=" + cache.parent_path().string()});
  };
  for (const char commit : {'a', 'b', 'b'}) EXPECT_EQ(run_of("v1", commit).status, 0);
  EXPECT_THAT(run_of(std::string(40, 'b'), 'a').err, HasSubstr("is of another model"));
}

TEST_F(Runs, ResumeWithTheDateThatTheyStartedOn) {
  model_ = fixtures_dir() / "models/qwen3_yarn";
  const std::string source =
      "{{ strftime_now('%Y') }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% "
      "endfor %}";
  write_file(scratch_ / "dated.jinja", source);
  write_file(data_, R"({"question": "When?", "answer": "Now."})");
  const Flags flags = {{"chat-template", scratch_ / "dated.jinja"}};
  Flags dated = flags;
  dated["template-time"] = "1000000000";
  train_until(INT64_MAX, dated);
  const std::string expected = course_of(out_);
  fs::remove_all(out_);
  train_until(5, dated);
  train_until(INT64_MAX, flags);
  EXPECT_EQ(course_of(out_), expected);
  EXPECT_EQ(read_file(out_ / "model/chat_template.jinja"), source);
  EXPECT_EQ(read_json_object(out_ / "model/tokenizer_config.json")["chat_template"], source);
}

TEST_F(Runs, SaveTheirStateWhenTheyDiverge) {
  const Outcome outcome =
      run({"--lr", "1e30", "--warmup-steps", "0", "--save-every", "1", "--keep", "1"});
  EXPECT_EQ(outcome.status, 1);
  const std::int64_t last = read_json_lines(out_ / "metrics.jsonl").back()["step"];
  EXPECT_EQ(read_json_object(checkpoint(last) / "checkpoint.json")["reason"], "divergence");
  EXPECT_EQ(checkpoints().size(), 2);
}

// Later releases must pass this with the fixtures as they are. Another processor rounds otherwise.
TEST_F(Runs, ResumeTheCheckpointsOfFormatOne) {
  data_ = fixtures_dir() / "runs/rows.jsonl";
  const std::tuple<const char*, Arguments, double> cases[] = {
      {"v1_fp32", {}, 1e-4},
      {"v1_fp16_async_int8", {"--dtype", "fp16", "--update", "async", "--moments", "int8"}, 1e-2}};
  for (const auto& [name, flags, tolerance] : cases) {
    fs::remove_all(out_);
    fs::copy(fixtures_dir() / "runs" / name, out_, fs::copy_options::recursive);
    const std::vector<Json> expected = read_json_lines(out_ / "metrics.jsonl");
    EXPECT_EQ(export_checkpoint({out_, scratch_ / name}), 7);
    const Outcome outcome = succeed(flags + Arguments{"--resume", "--json"});
    EXPECT_EQ(Json::parse(outcome.out)["resumed_from"], 7);
    const std::vector<Json> found = read_json_lines(out_ / "metrics.jsonl");
    ASSERT_EQ(found.size(), 15);
    for (std::size_t i = 0; i < found.size(); ++i)
      EXPECT_NEAR(found[i]["loss"], expected[i]["loss"], tolerance) << name;
  }
}

class RunsOnSimulatedGpus : public WithSimulator {};

TEST_F(RunsOnSimulatedGpus, ResumeToTheSameBitsOnOtherCardsAndGoOnWithoutAny) {
  const TempDir scratch;
  const fs::path out = scratch / "run";
  for (const char* update : {"exact", "async"}) {
    const Arguments command = {"train",
                               "--model",
                               fixtures_dir() / "runs/model",
                               "--data",
                               fixtures_dir() / "runs/rows.jsonl",
                               "--out",
                               out,
                               "--steps",
                               "4",
                               "--batch-size",
                               "4",
                               "--micro-batches",
                               "2",
                               "--lr",
                               "1e-2",
                               "--update",
                               update,
                               "--save-every",
                               "2",
                               "--save-dtype",
                               "fp32",
                               "--resume"};
    std::string expected;
    for (const char* gpus : {"1", "3"}) {
      const Outcome outcome = run_rondo(command, {simulator_, "--gpus", gpus});
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      if (expected.empty()) expected = course_of(out);
      EXPECT_EQ(course_of(out), expected);
      fs::remove_all(out / "checkpoints/step-4");
    }
    const double loss = read_json_lines(out / "metrics.jsonl").back()["loss"];
    EXPECT_THAT(run_rondo(command + Arguments{"--devices", "cpu"}).err,
                AllOf(HasSubstr("parameters in bf16"), HasSubstr("resuming from")));
    EXPECT_NEAR(read_json_lines(out / "metrics.jsonl").back()["loss"], loss, 1e-2);
    fs::remove_all(out);
  }
}

TEST_F(Runs, GoOnWithAProcessorThatHasNoAvx) {
  if (run_program({"qemu-x86_64", "--version"}).status != 0)
    GTEST_SKIP() << "qemu-x86_64 is absent";
  const Arguments flags = {"--dtype", "bf16", "--save-every", "13", "--resume"};
  succeed(flags);
  const double loss = read_json_lines(out_ / "metrics.jsonl").back()["loss"];
  fs::remove_all(checkpoint(15));
  const Outcome outcome = run(flags, {"qemu-x86_64", "-cpu", "Nehalem"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("resuming from"));
  EXPECT_NEAR(read_json_lines(out_ / "metrics.jsonl").back()["loss"], loss, 1e-2);
}

}  // namespace
}  // namespace rondo::test
