// Rondo inside another program: the trainer's hooks, the C API, and what the library leaves alone.

#include <fcntl.h>
#include <malloc.h>
#include <oneapi/tbb/global_control.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cmath>
#include <csignal>
#include <set>
#include <thread>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/system.h"
#include "rondo/optim/adamw.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/runtime/workers.h"
#include "rondo/tests/models/loopback_server.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/train/c_api.h"
#include "rondo/tools/train/run_plan.h"
#include "rondo/tools/train/trainer.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using test::error_of;

#define EXPECT_MENTIONS(message, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, message)
#define EXPECT_OK(call) EXPECT_EQ(call, RONDO_OK) << rondo_last_error()

fs::path tiny() { return test::fixtures_dir() / "models/qwen3_yarn"; }
fs::path tiny_rows() { return tiny() / "train.jsonl"; }
std::string weights_in(const fs::path& model) { return read_file(model / "model.safetensors"); }
CausalLm load_tiny() { return load_causal_lm(tiny(), {.dtype = DType::fp32}); }

// At a constant rate, a short run is the start of a longer one.
TrainOptions run_of(std::int64_t steps, const fs::path& out) {
  return {.job = {.model = tiny(),
                  .data = tiny_rows(),
                  .batch_size = 4,
                  .runtime = {.devices = "cpu:0,1"}},
          .out = out,
          .steps = steps,
          .lr = 1e-3,
          .schedule = Decay::constant,
          .save_dtype = DType::fp32};
}

TEST(Embedding, RowsInMemoryTrainLikeTheirFile) {
  const test::TempDir folder;
  write_file(folder / "rows.jsonl", R"({"text": "a \"quote\", a \\ and\na tab\t\u00e9"}
{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]}
{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
{"input_ids": [8, 9]}
)");
  TrainOptions options = run_of(2, folder / "file");
  options.job.data = folder / "rows.jsonl";
  train(options);

  Rows& rows = options.job.rows;
  rows.add_text("a \"quote\", a \\ and\na tab\t\u00e9");
  rows.add_messages({{"user", "hi"}, {"assistant", "hello"}});
  rows.add_tokens(std::vector{5, 6, 7}, std::vector{-100, -100, 7});
  rows.add_tokens(std::vector{8, 9});
  options.out = folder / "memory";
  EXPECT_MENTIONS(error_of([&] { train(options); }), "not both");
  options.job.data.clear();
  train(options);
  EXPECT_EQ(test::bits_of_run(folder / "memory"), test::bits_of_run(folder / "file"));
  EXPECT_TRUE(plan_run({.train = options}).predicted_hours);  // which takes data

  JobOptions bad = options.job;
  bad.rows.add_tokens(std::vector{1, 301});
  EXPECT_MENTIONS(error_of([&] { evaluate(bad); }), "--data in memory, row 5: ");
  EXPECT_EQ(rows.json().size(), 4);
}

TEST(Embedding, ACancelledRunKeepsEveryStepThatItTook) {
  for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
    const test::TempDir folder;
    TrainOptions options = run_of(3, folder.path());
    options.update = update;
    const std::string after_three = weights_in(train(options).model);

    std::int64_t reported = 0;
    options.steps = 50;
    options.overwrite = true;
    options.on_step = [&](const StepReport& step) { reported = step.step; };
    options.job.should_stop = [&] { return reported == 2; };  // the third is under way by then
    const TrainResult result = train(options);
    EXPECT_TRUE(result.cancelled);
    EXPECT_EQ(result.steps, 3);
    EXPECT_EQ(test::read_json_lines(folder / "metrics.jsonl").size(), 3);
    EXPECT_EQ(result.model, folder / "model.stopped");
    EXPECT_TRUE(weights_in(result.model) == after_three);
    EXPECT_TRUE(weights_in(folder / "model") == after_three);
  }
}

TEST(Embedding, AStopAtAnyMomentLeavesNothingOrAModel) {
  int before_steps = 0;
  int within_steps = 0;
  int after_steps = 0;
  for (int moment = 0;; ++moment) {
    const test::TempDir folder;
    TrainOptions options = run_of(3, folder / "run");
    options.eval_rows.add_text("held out");
    int asked = 0;
    options.job.should_stop = [&] { return asked++ == moment; };
    std::vector<std::int64_t> evaluated;
    options.on_eval = [&](std::int64_t step, const EvalResult&) { evaluated.push_back(step); };
    try {
      const TrainResult result = train(options);
      EXPECT_TRUE(fs::exists(result.model / "model.safetensors"));
      EXPECT_EQ(result.model.filename(), result.steps == 3 ? "model" : "model.stopped");
      EXPECT_EQ(result.cancelled, asked > moment);
      EXPECT_EQ(result.eval_loss.has_value(), !result.cancelled);
      if (!result.cancelled) {
        EXPECT_EQ(evaluated, (std::vector<std::int64_t>{0, 3}));
        break;
      }
      ++(result.steps < 3 ? within_steps : after_steps);
    } catch (const Cancelled&) {
      EXPECT_FALSE(fs::exists(options.out));
      ++before_steps;
    }
  }
  EXPECT_GT(std::min({before_steps, within_steps, after_steps}), 0);
}

class LoadedModel : public test::OnEachDevice {};

TEST_P(LoadedModel, TrainsLikeItsFolderAndOutlivesItsRuntimes) {
  const test::TempDir folder;
  TrainOptions options = run_of(2, folder / "first");
  options.job.runtime = {.devices = GetParam(), .device_memory = 256 << 20};
  options.job.dtype = DType::fp32;
  options.job.max_length = 16;
  options.job.batch_size = 32;
  options.job.data.clear();
  options.job.rows.add_tokens(std::vector{3, 1, 4, 1, 5, 9, 2, 6});
  options.update = UpdateMode::async;
  options.job.model = train(options).model;
  options.out = folder / "second";
  const fs::path second = train(options).model;

  CausalLm model = load_tiny();
  EXPECT_MENTIONS(error_of([&] { train(model, options); }), "loaded already");
  options.job.model.clear();
  options.out.clear();
  const double before = evaluate(model, options.job).loss;
  EXPECT_TRUE(train(model, options).model.empty());
  train(model, options);
  EXPECT_LT(evaluate(model, options.job).loss, before);
  model.save(folder / "saved", DType::fp32);
  EXPECT_TRUE(weights_in(folder / "saved") == weights_in(second));
}

TEST_P(LoadedModel, KeepsNoDeviceOnceItsRuntimeIsDestroyed) {
  const CausalLm model = load_tiny();
  AdamW optimizer(model.parameters());
  const std::vector<std::int32_t> ids = {3, 1, 4, 1, 5};
  const Batch batch = pack(std::vector{Row{ids, ids}});
  Future<double> loss;
  Future<StepResult> step;
  std::weak_ptr<Device> device;  // which owns the arena, the streams and their staging rings
  {
    const Runtime runtime({.devices = GetParam(), .device_memory = 256 << 20});
    device = workers_of(runtime)->devices().front();
    Pipeline pipeline(runtime, model.layers(), {.update = UpdateMode::async});
    loss = pipeline.forward_backward(batch.inputs, batch.labels, model.loss());
    step = pipeline.step(optimizer);
  }
  EXPECT_TRUE(device.expired());
  EXPECT_GT(loss.get(), 0);
  EXPECT_FALSE(step.get().skipped);
}

INSTANTIATE_ON_EACH_DEVICE(LoadedModel);

/// Runs `action` in a new process, which must get to its end, fail no check, and print nothing.
void expect_alone(void (*action)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    std::fflush(stdout);  // GoogleTest's own
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
    action();
    std::fflush(stdout);
    const testing::TestResult& result =
        *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i)
      std::fputs(result.GetTestPartResult(i).message(), stderr);
    std::fputs("the end", stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "^the end$");
}

/// Whether each standard signal is blocked, and its handler.
std::string signal_state() {
  std::string state;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  for (int signal = 1; signal <= SIGSYS; ++signal) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    state += fmt::format("{}:{} ", sigismember(&blocked, signal),
                         reinterpret_cast<void*>(action.sa_handler));
  }
  return state;
}

TEST(Embedding, PrintsNothingAndLeavesSignalsAlone) {
  expect_alone([] {
    for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
    const std::string before = signal_state();
    const test::TempDir folder;
    TrainOptions options = run_of(2, folder / "run");
    options.lr = 2;                     // worth a warning
    options.job.runtime.threads = 500;  // oneTBB would print one of its own
    options.on_step = [&](const StepReport&) { EXPECT_EQ(signal_state(), before); };
    train(options);

    rlimit limit{};
    ::getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = 16 << 10;
    ::setrlimit(RLIMIT_FSIZE, &limit);
    options.overwrite = true;
    EXPECT_MENTIONS(error_of<Error>([&] { train(options); }), "File too large");
    EXPECT_MENTIONS(error_of([&] {
                      load_causal_lm(tiny(), {.dtype = DType::fp32, .map_weights = folder.path()});
                    }),
                    folder.path().string());

    ::mkfifo((folder / "pipe").c_str(), 0600);
    const int reader = ::open((folder / "pipe").c_str(), O_RDONLY | O_NONBLOCK);
    File pipe = File::create(folder / "pipe");
    ::close(reader);
    EXPECT_MENTIONS(error_of<Error>([&] { pipe.write("x"); }), "Broken pipe");
    EXPECT_EQ(signal_state(), before);
  });
}

TEST(Embedding, ADownloadTakesNoSignalAndCanBeCancelled) {
  expect_alone([] {
    const test::TempDir cache;
    const std::string config(std::size_t{2} << 20, ' ');
    const test::LoopbackServer server([&](const test::HttpRequest& request) -> test::HttpReply {
      if (!request.path().starts_with("/api/")) return {200, "ETag: \"1\"\r\n", config};
      return {.body = R"({"sha": ")" + std::string(40, 'a') +
                      R"(", "siblings": [{"rfilename": "config.json"}]})"};
    });
    setenv("no_proxy", "127.0.0.1", 1);
    setenv("HF_ENDPOINT", server.url().c_str(), 1);
    setenv("HF_HUB_CACHE", cache.path().c_str(), 1);
    setenv("HF_TOKEN", "none", 1);
    unsetenv("HF_HUB_OFFLINE");
    std::uint64_t fetched = 0;
    const Log log{.download = [&](std::string_view, std::uint64_t done, std::uint64_t) {
      struct sigaction action {};
      sigaction(SIGPIPE, nullptr, &action);
      EXPECT_EQ(action.sa_handler, SIG_DFL);
      fetched = done;
    }};
    std::signal(SIGPIPE, SIG_DFL);
    JobOptions job = run_of(1, {}).job;
    job.model = "org/tiny";
    job.should_stop = [] { return true; };
    try {
      evaluate(job, log);
      ADD_FAILURE() << "not cancelled";
    } catch (const Cancelled&) {
      EXPECT_GT(fetched, 0);
      EXPECT_LT(fetched, config.size());
    } catch (const InputError& error) {
      EXPECT_MENTIONS(error.what(), "this build cannot download");
    }
  });
}

std::ptrdiff_t count_in(const char* folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

TEST(Embedding, GivesBackMemoryThreadsAndFiles) {
  expect_alone([] {
    const std::ptrdiff_t threads = count_in("/proc/self/task");
    const std::ptrdiff_t files = count_in("/proc/self/fd");
    const auto held = [] {
      ::malloc_trim(0);
      return resident_bytes();
    };
    const auto train_with_vocabulary = [](int size) {
      const test::ModelCopy model("qwen3_yarn");
      model.patch_config({{"vocab_size", size}});
      TrainOptions options = run_of(2, model.path() / "run");
      options.job.model = model.path();
      options.job.batch_size = 1;
      options.from_scratch = true;
      std::size_t during = 0;
      options.on_step = [&](const StepReport&) { during = resident_bytes(); };
      train(options);
      return during;
    };
    tbb::task_scheduler_handle scheduler{tbb::attach{}};
    train_with_vocabulary(20'000);  // loads the code, and what is made once for a process
    const std::size_t resident = held();
    const std::size_t allocated = ::mallinfo2().uordblks;
    EXPECT_GT(train_with_vocabulary(200'000), resident + (100 << 20));
    for (int i = 0; i < 8; ++i) train_with_vocabulary(400);
    EXPECT_LT(held(), resident + (4 << 20));
    EXPECT_LT(::mallinfo2().uordblks, allocated + (64 << 10));
    EXPECT_EQ(count_in("/proc/self/fd"), files);

    // oneTBB's threads are the process's. They end on request only if Rondo has let go of them.
    EXPECT_TRUE(tbb::finalize(scheduler, std::nothrow));
    for (int i = 0; i < 1000 && count_in("/proc/self/task") > threads; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));  // /proc lags behind a join
    EXPECT_EQ(count_in("/proc/self/task"), threads);
  });
}

class CApi : public testing::Test {
 protected:
  CApi() {
    EXPECT_OK(rondo_options_create(&options));
    for (const auto& [name, value] : {std::pair{"devices", "cpu:0,1"},
                                      {"batch-size", "4"},
                                      {"steps", "3"},
                                      {"lr", "1e-3"},
                                      {"schedule", "constant"},
                                      {"save-dtype", "fp32"}})
      EXPECT_OK(rondo_options_set(options, name, value));
    EXPECT_OK(rondo_options_set(options, "data", tiny_rows().c_str()));
    EXPECT_OK(rondo_load(tiny().c_str(), options, &model));
  }
  ~CApi() override {
    EXPECT_OK(rondo_model_free(model));
    rondo_options_free(options);
  }

  static void expect_refusal(rondo_status status, const char* part) {
    EXPECT_EQ(status, RONDO_INPUT_ERROR) << part;
    EXPECT_MENTIONS(rondo_last_error(), part);
  }

  const test::TempDir folder;
  rondo_options* options = nullptr;
  rondo_model* model = nullptr;
  rondo_train_result trained{.size = sizeof(rondo_train_result)};
  rondo_eval_result evaluated{.size = sizeof(rondo_eval_result)};
};

TEST_F(CApi, ACancelledModelIsThatOfTheCommand) {
  const fs::path run = folder / "run";
  ASSERT_EQ(test::run_rondo({"train", "--model", tiny(), "--data", tiny_rows(), "--out", run,
                             "--devices", "cpu", "--batch-size", "4", "--steps", "3", "--lr",
                             "1e-3", "--schedule", "constant", "--save-dtype", "fp32"})
                .status,
            0);
  std::vector<rondo_step> steps;
  std::string log;
  using Steps = decltype(steps);
  rondo_options_on_step(
      options,
      [](void* user, const rondo_step* step) { static_cast<Steps*>(user)->push_back(*step); },
      &steps);
  rondo_options_should_stop(
      options, [](void* user) -> int32_t { return static_cast<Steps*>(user)->size() == 2; },
      &steps);
  rondo_options_on_log(
      options,
      [](void* user, int32_t, const char* text) { *static_cast<std::string*>(user) += text; },
      &log);
  rondo_options_set(options, "steps", "50");
  EXPECT_EQ(rondo_train(model, options, &trained), RONDO_CANCELLED);
  EXPECT_EQ(trained.steps, 3);
  EXPECT_TRUE(std::isnan(trained.eval_loss));
  EXPECT_MENTIONS(log, "training: 50 steps");
  const std::vector<Json> metrics = test::read_json_lines(run / "metrics.jsonl");
  ASSERT_EQ(steps.size(), metrics.size());
  EXPECT_EQ(steps.back().loss, metrics.back().at("loss").get<double>());
  EXPECT_EQ(steps.back().grad_norm, metrics.back().at("grad_norm").get<double>());
  EXPECT_OK(rondo_save(model, (folder / "saved").c_str(), options));
  EXPECT_STREQ(rondo_last_error(), "");
  EXPECT_TRUE(weights_in(folder / "saved") == weights_in(run / "model"));

  JobOptions job = run_of(1, {}).job;
  job.model = run / "model";
  EXPECT_OK(rondo_evaluate(model, options, &evaluated));
  EXPECT_EQ(evaluated.loss, evaluate(job).loss);
}

TEST_F(CApi, RefusesNullAndWrongArguments) {
  const char* rows[] = {R"({"text": "fine"})", "{", nullptr};
  rondo_model* other = model;
  expect_refusal(rondo_options_create(nullptr), "`options` is NULL");
  expect_refusal(rondo_options_set(nullptr, "lr", "1"), "`options` is NULL");
  expect_refusal(rondo_options_set(options, nullptr, "1"), "`name` is NULL");
  expect_refusal(rondo_options_set(options, "lr", nullptr), "`value` is NULL");
  expect_refusal(rondo_options_set(options, "lr", "fast"), "--lr is 'fast'");
  expect_refusal(rondo_options_set(options, "max_length", "8"), "max-length");
  expect_refusal(rondo_options_set(options, std::string(9000, 'x').c_str(), ""), "no option");
  expect_refusal(rondo_options_set_rows(nullptr, "data", rows, 1), "`options` is NULL");
  expect_refusal(rondo_options_set_rows(options, "lr", rows, 1), "expected data or eval-data");
  expect_refusal(rondo_options_set_rows(options, "data", nullptr, 1), "`rows` is NULL");
  expect_refusal(rondo_options_set_rows(options, "data", rows, 0), "`count` is 0");
  expect_refusal(rondo_options_set_rows(options, "data", rows, 3), "`rows[2]` is NULL");
  expect_refusal(rondo_options_on_log(nullptr, nullptr, nullptr), "`options` is NULL");
  expect_refusal(rondo_options_on_step(nullptr, nullptr, nullptr), "`options` is NULL");
  expect_refusal(rondo_options_should_stop(nullptr, nullptr, nullptr), "`options` is NULL");
  expect_refusal(rondo_load(tiny().c_str(), options, nullptr), "`model` is NULL");
  expect_refusal(rondo_load(nullptr, options, &other), "`folder_or_id` is NULL");
  expect_refusal(rondo_load(folder.path().c_str(), options, &other), "config.json");
  EXPECT_EQ(other, nullptr);
  expect_refusal(rondo_train(nullptr, options, nullptr), "`model` is NULL");
  expect_refusal(rondo_train(model, nullptr, nullptr), "--data is missing");
  expect_refusal(rondo_evaluate(model, options, nullptr), "`result` is NULL");
  expect_refusal(rondo_save(model, nullptr, options), "`folder` is NULL");
  expect_refusal(rondo_save(model, "", options), "`folder` is empty");
  trained.size = 0;
  expect_refusal(rondo_train(model, options, &trained), "sizeof");
  EXPECT_OK(rondo_options_set_rows(options, "data", rows, 2));
  expect_refusal(rondo_evaluate(model, options, &evaluated), "--data in memory, row 2");
  EXPECT_OK(rondo_options_set(options, "dtype", "bf16"));
  expect_refusal(rondo_train(model, options, nullptr), "loaded in fp32");

  std::thread([] { EXPECT_STREQ(rondo_last_error(), ""); }).join();
  EXPECT_OK(rondo_model_free(nullptr));
  rondo_options_free(nullptr);
}

TEST_F(CApi, SurvivesCallbacksThatReenterOrThrow) {
  rondo_options_on_step(
      options,
      [](void* user, const rondo_step*) {
        expect_refusal(rondo_model_free(static_cast<rondo_model*>(user)), "in use");
        expect_refusal(rondo_train(static_cast<rondo_model*>(user), nullptr, nullptr), "in use");
        throw 1;
      },
      model);
  EXPECT_EQ(rondo_train(model, options, nullptr), RONDO_ERROR);
  rondo_options_on_step(options, nullptr, nullptr);
  EXPECT_OK(rondo_train(model, options, nullptr));
}

TEST_F(CApi, FillsInOnlyWhatItKnowsOfANewerStruct) {
  struct {
    rondo_eval_result known;
    double later = 7;
  } newer{{.size = sizeof newer}};
  EXPECT_OK(rondo_evaluate(model, options, &newer.known));
  EXPECT_EQ(newer.known.size, sizeof(rondo_eval_result));
  EXPECT_EQ(newer.later, 7);
}

TEST_F(CApi, HasEveryFlagThatTheCommandHasForLanguageModels) {
  const std::string help = test::run_rondo({"train", "--help"}).out;
  const std::string help_of_plan = test::run_rondo({"plan", "--help"}).out;
  // A model in memory trains on one host.
  const std::set<std::string> lacking = {"model",       "config",      "json",        "alone",
                                         "collectives", "bucket-size", "host-timeout"};
  int flags = 0;
  for (std::size_t at = 0; (at = help.find("\n  --", at)) != help.npos;) {
    at += 5;
    const std::string name = help.substr(at, help.find_first_of(" {\n", at) - at);
    if (help_of_plan.find("\n  --" + name) == help.npos) continue;
    rondo_options_set(options, name.c_str(), "");
    EXPECT_EQ(std::string_view(rondo_last_error()).starts_with("there is no option"),
              lacking.contains(name))
        << name;
    ++flags;
  }
  EXPECT_GT(flags, 40);
}

}  // namespace
}  // namespace rondo
