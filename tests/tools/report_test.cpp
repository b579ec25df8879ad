#include "rondo/tools/report/report.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/fixture_runs.h"
#include "rondo/tools/report/bottleneck.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::Not;

class Report : public FixtureRuns {
 protected:
  std::string page_of(const std::vector<fs::path>& runs) {
    return read_file(write_report({runs, scratch_ / "page.html"}, log_).page);
  }

  fs::path model_ = fixtures_dir() / "models/qwen3_yarn";
};

TEST_F(Report, ShowsAFinishedRunAndNeedsNoOtherFile) {
  const TrainResult result = tune(model_, {{"steps", "12"},
                                           {"devices", "cpu:0,1"},
                                           {"micro-batches", "4"},
                                           {"eval-data", model_ / "train.jsonl"}});
  const Outcome outcome = run_rondo({"report", out_, "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out)["report"], (out_ / "report.html").string());
  const std::string page = read_file(out_ / "report.html");
  for (const char* part :
       {"All 12", ">Loss<", ">Evaluation loss<", ">Learning rate<", ">Gradient norm<", ">Tokens/s<",
        ">Host memory, GiB<", "timeline of step 11", ">cpu:0 compute<", ">cpu:1 compute<",
        ">optimizer<", "The speed is limited by", ">weight_decay<"})
    EXPECT_THAT(page, HasSubstr(part));
  EXPECT_THAT(page, HasSubstr(fmt::format("{:.4f} → {:.4f}", *result.initial_eval_loss,
                                          *result.eval_loss)));
  for (const char* part : {"<script", "href=", "src=", "url(", "nan,", ",nan"})
    EXPECT_THAT(page, Not(HasSubstr(part)));
}

TEST_F(Report, ShowsARunThatIsUnderWay) {
  TrainOptions options = options_for(model_, {{"steps", "6"}});
  std::vector<std::string> pages;
  options.on_step = [&](const StepReport& /*report*/) { pages.push_back(page_of({out_})); };
  train(options);
  EXPECT_THAT(pages.at(0), AllOf(HasSubstr("1 of 6<"), HasSubstr("No step has been timed")));
  EXPECT_THAT(pages.at(3), AllOf(HasSubstr("4 of 6<"), HasSubstr("timeline of step 2")));

  File metrics = File::append(out_ / "metrics.jsonl");
  metrics.write(R"({"step": 7, "lo)");
  EXPECT_THAT(page_of({out_}), HasSubstr("All 6"));
  EXPECT_EQ(warnings_, "");
  metrics.write("\n");
  write_file(out_ / "step_timeline.json", R"({"format_version": 1, "tracks": 3})");
  EXPECT_THAT(page_of({out_}), HasSubstr("All 6"));
  EXPECT_THAT(warnings_, AllOf(HasSubstr("metrics.jsonl, line 7"),
                               HasSubstr("step_timeline.json is left out")));
}

TEST_F(Report, CountsDevicesThatDidNothing) {
  tune(model_, {{"devices", "cpu:0,1,2,3,4,5,6,7"}, {"batch-size", "1"}});
  const std::string page = page_of({out_});
  for (int device = 0; device < 8; ++device)
    EXPECT_THAT(page, HasSubstr(fmt::format(">cpu:{} compute<", device)));
}

TEST_F(Report, HasEachStepsMemoryOnceAfterResuming) {
  const Flags flags = {{"save-every", "2"}, {"resume", "true"}};
  tune(model_, flags);
  fs::remove_all(out_ / "checkpoints/step-4");
  train(options_for(model_, flags));
  std::vector<int> steps;
  for (const Json& line : read_json_lines(out_ / "usage.jsonl")) steps.push_back(line["step"]);
  EXPECT_THAT(steps, testing::ElementsAre(1, 2, 3, 4));
}

TEST_F(Report, ComparesRunsAndKeepsTheirNamesAsText) {
  const std::string markup = "<img a=\"1\" b='2'>&amp;{0}";
  fs::copy_file(model_ / "train.jsonl", scratch_ / (markup + ".jsonl"));
  tune(model_, {{"data", scratch_ / (markup + ".jsonl")}, {"lr", "0.003"}});
  fs::rename(out_, scratch_ / markup);
  tune(model_, {});
  for (const std::string& page : {page_of({scratch_ / markup}), page_of({out_, scratch_ / markup})})
    EXPECT_THAT(page,
                AllOf(Not(HasSubstr("<img")),
                      HasSubstr("&#60;img a=&#34;1&#34; b=&#39;2&#39;&#62;&#38;amp;{0}.jsonl")));
  EXPECT_THAT(
      page_of({out_, scratch_ / markup}),
      AllOf(HasSubstr(R"(<tr class="differs"><th scope="row">lr</th><td>0.01</td><td>0.003</td>)"),
            HasSubstr(R"(<tr><th scope="row">seed<)"), HasSubstr("<g class=\"c1\">")));
}

TEST_F(Report, ShowsTheRunsOfEveryFormatAndRefusesOtherFolders) {
  for (const fs::path& run : fs::directory_iterator(fixtures_dir() / "runs")) {
    if (!fs::exists(run / "run.json")) continue;
    EXPECT_THAT(page_of({run}), HasSubstr("All 15")) << run;
  }
  EXPECT_THAT(page_of({fixtures_dir() / "runs/v1_dpo"}),
              AllOf(HasSubstr("timeline of step 13"), HasSubstr(">Host memory, GiB<")));
  EXPECT_THAT(error_of([&] { page_of({model_}); }), HasSubstr("is not a run's folder"));
  EXPECT_THAT(error_of([&] { write_report({{out_}, out_ / "run.json"}, {}); }), HasSubstr(".html"));
}

TEST(Bottleneck, IsWhatTheDevicesWaitForLongest) {
  using report::Limit;
  const Json settings = {{"update", "exact"}, {"dtype", "fp32"}, {"max_length", 64}};
  for (const auto& [track, limit, flag] : std::vector<std::tuple<std::string, Limit, std::string>>{
           {"cuda:1 compute", Limit::compute, "--dtype bf16"},
           {"cuda:1 weights up", Limit::link, "--batch-size"},
           {"optimizer", Limit::optimizer, "--update async"},
           {"network 0", Limit::network, "--update async"},
           {"data", Limit::data, "--data-cache"}}) {
    // Work that compute hides costs nothing.
    report::StepTimeline timeline{
        5,
        10,
        {{"cuda:1 compute", {{"forward", 0, 4}}}, {"cuda:1 down", {{"gradients down", 1, 5}}}}};
    timeline.tracks[track].push_back({"any", 5, 9.5});
    const report::Bottleneck found = report::find_bottleneck(timeline, settings);
    EXPECT_EQ(found.limit, limit) << track;
    EXPECT_NEAR(found.shares[static_cast<int>(limit)],
                limit == Limit::compute ? 0.85
                : limit == Limit::link  ? 0.55
                                        : 0.45,
                1e-12);
    EXPECT_NEAR(found.shares.back(), 0.05, 1e-12);
    EXPECT_THAT(found.advice, Contains(HasSubstr(flag))) << track;
  }
  const report::StepTimeline in_turn{
      5, 2, {{"cuda:1 compute", {{"forward", 0, 1}}}, {"cuda:10 compute", {{"backward", 1, 2}}}}};
  EXPECT_THAT(report::find_bottleneck(in_turn, settings).finding,
              HasSubstr("lost 50% to other devices"));
}

TEST(Help, HasAnExampleForEachCommand) {
  for (const char* command : {"train", "eval", "plan", "bench", "doctor", "tokenize", "export",
                              "merge", "generate", "report"}) {
    EXPECT_THAT(run_rondo({"--help"}).out, HasSubstr(fmt::format("\n  {} ", command)));
    EXPECT_THAT(run_rondo({command, "--help"}).out,
                HasSubstr(fmt::format("Example: rondo {} ", command)));
  }
}

}  // namespace
}  // namespace rondo::test
