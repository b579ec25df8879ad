// `--loss dpo`.

#include <gmock/gmock.h>

#include <cmath>

#include "rondo/core/device.h"
#include "rondo/core/file.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/fixture_runs.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

class Dpo : public FixtureRuns {
 protected:
  Flags flags_for(const std::string& kind, Flags flags) const {
    flags.insert({{"loss", "dpo"},
                  {"beta", expected_["beta"].dump()},
                  {"data", pairs_},
                  {"eval-data", pairs_},
                  {"steps", "8"},
                  {"lr", "1e-3"},
                  {"schedule", "constant"},
                  {"no-shuffle", "true"},
                  {"dtype", "fp32"},
                  {"micro-batches", "2"}});
    if (kind == "lora") flags["adapter"] = model_ / "adapter";
    return flags;
  }

  void expect_pytorchs_run(const std::string& kind, const std::string& devices) {
    tune(model_, flags_for(kind, {{"devices", devices}, {"device-memory", "32M"}}));
    const std::vector<Json> lines = read_json_lines(out_ / "metrics.jsonl");
    ASSERT_EQ(lines.size(), 10U);
    EXPECT_EQ(lines[1]["reward_margin"], 0.0);
    for (int step = 1; step <= 8; ++step) {
      const Json& wanted = expected_[kind]["steps"][step - 1];
      for (const char* key : {"loss", "reward_margin", "reward_accuracy"})
        EXPECT_NEAR(lines[step].at(key), wanted[key], 1e-4) << kind << ' ' << key << step;
      EXPECT_NEAR(lines[step]["grad_norm"].get<double>() / wanted["grad_norm"].get<double>(), 1,
                  1e-4);
    }
    EXPECT_NEAR(lines.front()["eval_loss"], std::log(2), 1e-6);
    for (const auto& [key, wanted] : expected_[kind]["evaluation"].items())
      EXPECT_NEAR(lines.back().at("eval_" + key), wanted, 1e-4) << kind << ' ' << key;
  }

  Outcome tokenize(const std::string& name, const std::string& text,
                   const Arguments& flags = {"--loss", "dpo"}) const {
    write_file(scratch_ / name, text);
    return run_rondo(Arguments{"tokenize", "--model", model_, "--data", scratch_ / name} + flags);
  }

  fs::path pairs_ = fixtures_dir() / "preferences/pairs.jsonl";
  Json expected_ = read_json_object(pairs_.parent_path() / "expected.json");
  fs::path model_ = fixtures_dir() / expected_["base"].get<std::string>();
};

TEST_F(Dpo, EqualsAPlainPyTorchLoop) {
  for (const char* kind : {"full", "lora"}) expect_pytorchs_run(kind, "cpu");
}

TEST_F(Dpo, EqualsAPlainPyTorchLoopOn_cuda) {
  if (find_cuda_devices().count == 0) GTEST_SKIP() << "no CUDA device";
  expect_pytorchs_run("lora", "cuda:0");
}

TEST_F(Dpo, ResumesToTheSameBitsOnOtherDevicesWithTheReferencesThatItKept) {
  const auto course = [&](const fs::path& model) {
    std::string bits = read_file(
        model / (model.filename() == "model" ? "model.safetensors" : "adapter_model.safetensors"));
    for (Json line : read_json_lines(out_ / "metrics.jsonl")) {
      line.erase("tokens_per_second");
      bits += line.dump();
    }
    return std::hash<std::string>()(bits);
  };
  for (const std::string kind : {"full", "lora"}) {
    Flags flags = flags_for(kind, {{"no-shuffle", "false"},
                                   {"batch-size", "5"},
                                   {"resume", "true"},
                                   {"update", kind == "full" ? "async" : "exact"}});
    const std::size_t expected = course(tune(model_, flags).model);
    tune_until(2, model_, flags);
    flags["devices"] = "cpu:0,1,2";
    std::string said;
    const TrainResult result =
        train(options_for(model_, flags), {.info = [&](std::string_view text) { said += text; }});
    EXPECT_GE(result.resumed_from, 2);
    EXPECT_THAT(said, testing::Not(HasSubstr("scoring")));
    EXPECT_EQ(course(result.model), expected) << kind;

    flags["beta"] = "0.5";
    EXPECT_THAT(error_of([&] { train(options_for(model_, flags)); }),
                HasSubstr("beta was 0.2, and is 0.5"));
  }
}

TEST_F(Dpo, ResumesTheCheckpointOfFormatOneWithItsReferences) {
  const fs::path runs = fixtures_dir() / "runs";
  const fs::path model = scratch_ / "base";
  for (const char* part : {"model", "tokenizer"}) fs::copy(runs / part, model);
  fs::copy(runs / "v1_dpo", out_, fs::copy_options::recursive);
  const Outcome outcome =
      run_rondo({"train", "--config", runs / "v1_dpo/run.json", "--model", model, "--data",
                 runs / "pairs.jsonl", "--out", out_, "--resume", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out)["resumed_from"], 7);
  EXPECT_THAT(outcome.err, testing::Not(HasSubstr("scoring")));
  const Json stored = read_json_lines(runs / "v1_dpo/metrics.jsonl").back();
  const Json last = read_json_lines(out_ / "metrics.jsonl").back();
  for (const char* key : {"step", "loss", "reward_margin"})
    EXPECT_NEAR(last.at(key), stored.at(key), 1e-4) << key;
}

TEST_F(Dpo, ScoresWithTheFirstWeightsThePairsThatALongerRunAdds) {
  Flags flags = flags_for("full", {{"steps", "2"}, {"save-every", "2"}, {"resume", "true"}});
  flags.erase("eval-data");
  tune(model_, flags);
  flags["steps"] = "8";
  EXPECT_EQ(train(options_for(model_, flags)).resumed_from, 2);
  const std::vector<Json> lines = read_json_lines(out_ / "metrics.jsonl");
  for (int step = 0; step < 8; ++step)
    EXPECT_NEAR(lines.at(step)["loss"], expected_["full"]["steps"][step]["loss"], 1e-4) << step;
}

TEST_F(Dpo, LabelsOnlyTheAnswers) {
  write_file(scratch_ / "out.jsonl", tokenize("pairs.jsonl", read_file(pairs_)).out);
  EXPECT_EQ(read_json_lines(scratch_ / "out.jsonl"),
            read_json_lines(pairs_.parent_path() / "tokens.jsonl"));
}

TEST_F(Dpo, ReadsPairsInTheirUsualShapes) {
  const Json asked = {{"role", "user"}, {"content", "the theme"}};
  const Json good = {{"role", "assistant"}, {"content", "returns"}};
  const Json bad = {{"role", "assistant"}, {"content", "goes"}};
  const auto list = [](std::vector<Json> messages) { return Json(std::move(messages)); };
  const Json whole = {{"chosen", list({asked, good})}, {"rejected", list({asked, bad})}};
  const std::string expected = tokenize("plain.jsonl",
                                        Json{{"messages", list({asked, good})}}.dump() + '\n' +
                                            Json{{"messages", list({asked, bad})}}.dump(),
                                        {})
                                   .out;
  ASSERT_FALSE(expected.empty());
  Json repeated = whole;
  repeated.update({{"prompt", "the theme"}, {"messages", whole["chosen"]}});
  for (const Json& row :
       {whole, repeated, Json{{"input", "the theme"}, {"chosen", "returns"}, {"rejected", "goes"}},
        Json{{"prompt", "the theme"}, {"chosen", list({good})}, {"rejected", list({bad})}},
        Json{{"prompt", list({asked})}, {"chosen", "returns"}, {"rejected", "goes"}},
        Json{{"instruction", "the theme"},
             {"input", ""},
             {"chosen", "returns"},
             {"rejected", "goes"}},
        Json{
            {"system", ""}, {"question", "the theme"}, {"chosen", "returns"}, {"rejected", "goes"}},
        Json::parse(R"({"conversations": [{"from": "human", "value": "the theme"}],
                            "chosen": {"from": "gpt", "value": "returns"}, "rejected": {"from": "gpt", "value": "goes"}})")}) {
    const Outcome outcome = tokenize("row.jsonl", row.dump());
    EXPECT_EQ(outcome.out, expected) << row << outcome.err;
  }
  EXPECT_EQ(tokenize("a.csv", "Question; Chosen ;REJECTED\r\nthe theme;returns;goes\r\n").out,
            expected);
  EXPECT_EQ(tokenize("b.csv", "question,good,bad\nthe theme,returns,goes\n",
                     {"--loss", "dpo", "--column", "chosen=good", "--column", "rejected=bad"})
                .out,
            expected);
  const std::string with_input =
      tokenize("d.jsonl",
               R"({"instruction": "a", "input": "b", "chosen": "returns", "rejected": "goes"})")
          .out;
  EXPECT_EQ(tokenize("e.jsonl", Json{{"instruction", "a"},
                                     {"input", "b"},
                                     {"chosen", list({good})},
                                     {"rejected", list({bad})}}
                                    .dump())
                .out,
            with_input);
  Json told = whole;
  told["prompt"] = list({{{"role", "system"}, {"content", "briefly"}}, asked});
  EXPECT_THAT(tokenize("f.jsonl", told.dump(), {"--loss", "dpo", "--show"}).out,
              HasSubstr("briefly"));
  EXPECT_EQ(tokenize("g.jsonl",
                     R"({"question": "a", "chosen": "{\"from\": 1}", "rejected": "{\"role\": 2}"})")
                .status,
            0);
  const std::string apart =
      tokenize("c.jsonl",
               R"({"prompt": "the theme", "chosen": " goes on", "rejected": " goes off"})")
          .out;
  EXPECT_EQ(std::ranges::count(apart, '\n'), 2);
}

TEST_F(Dpo, RefusesWhatIsNoPairAndSaysWhy) {
  const std::string good = "{\"prompt\": \"a\", \"chosen\": \"b\", \"rejected\": \"c\"}\n";
  for (
      const auto& [row, cause] : std::map<std::string, std::string>{
          {R"({"prompt": "a", "chosen": "b"})", "`rejected` is missing"},
          {R"({"prompt": "a", "chosen": "b", "rejected": [{"role": "assistant", "content": "c"}]})",
           "both be text"},
          {R"({"question": "", "chosen": "I do", "rejected": "I do not"})", "`question` is empty"},
          {R"({"chosen": "b", "rejected": "c"})", "no `prompt`"}}) {
    const Outcome outcome = tokenize("bad.jsonl", good + row);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("bad.jsonl, line 2"), HasSubstr(cause)));
  }
  EXPECT_THAT(tokenize("pairs.jsonl", good, {}).err, HasSubstr("--loss dpo"));
  EXPECT_THAT(tokenize("pairs.csv", "prompt,chosen,rejected\na,b,c\n", {}).err,
              HasSubstr("--loss dpo"));
  EXPECT_THAT(error_of([&] { tune(model_, {{"beta", "0.1"}}); }), HasSubstr("needs --loss dpo"));
  EXPECT_THAT(error_of([&] {
                tune(model_, flags_for("full", {{"beta", "0"}}));
              }),
              HasSubstr("above 0"));
}

}  // namespace
}  // namespace rondo::test
