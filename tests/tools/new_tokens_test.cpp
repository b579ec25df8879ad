// `--add-tokens`.

#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/fixture_runs.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class AddedTokens : public FixtureRuns {
 protected:
  AddedTokens() {
    write_file(scratch_ / "tokens.txt",
               "\xEF\xBB\xBF<|tool|>\r\n\r\n ritornello \r\n<|im_end|>\r\nritornello\r\n");
    write_file(scratch_ / "train.jsonl",
               "{\"text\": \"the ritornello<|tool|> returns\"}\n{\"text\": \"one ritornello\"}\n");
  }

  Flags with(Flags flags) const {
    flags.insert({{"add-tokens", scratch_ / "tokens.txt"},
                  {"data", scratch_ / "train.jsonl"},
                  {"save-dtype", "fp32"}});
    return flags;
  }
  static Tokenizer tokenizer_of(const fs::path& folder) {
    return Tokenizer::load(folder / "tokenizer.json");
  }

  fs::path tied_ = fixtures_dir() / "models/qwen3_yarn";
  fs::path untied_ = fixtures_dir() / "models/llama_bias";
};

TEST_F(AddedTokens, StartAtTheMeanRowAndAreInTheExportedTokenizer) {
  // The last has rows to spare.
  for (const fs::path& base : {tied_, untied_, fixtures_dir() / "hybrids/qwen3_5"}) {
    const auto known = static_cast<std::int32_t>(tokenizer_of(base).size());
    const fs::path model = tune(base, with({{"lr", "1e-30"}, {"steps", "1"}})).model;
    EXPECT_THAT(tokenizer_of(model).encode("ritornello<|tool|>"), ElementsAre(known + 1, known));
    EXPECT_THAT(warnings_, HasSubstr("'<|im_end|>'"));
    const ModelCopy::Tensors after = read_tensors(model);
    for (const auto& [name, table] : read_tensors(base)) {
      if (!name.ends_with("embed_tokens.weight") && name != "lm_head.weight") continue;
      const std::int64_t width = table.size(1);
      std::vector<float> expected = floats_of(table);
      expected.resize(std::max<std::size_t>(expected.size(), (known + 2) * width));
      for (std::int64_t i = known * width; i < (known + 2) * width; ++i) {
        double sum = 0;
        for (std::int64_t row = 0; row < known; ++row) sum += expected[row * width + i % width];
        expected[i] = floats_of(
            Tensor::from(std::vector{static_cast<float>(sum / known)}).to(DType::bf16))[0];
      }
      EXPECT_EQ(floats_of(after.at(name)), expected) << base << name;
    }
  }
}

TEST_F(AddedTokens, ComeAfterThoseThatOnlyTheTokenizersConfigLists) {
  const ModelCopy copy("qwen3_yarn");
  const auto next = static_cast<std::int32_t>(tokenizer_of(copy.path()).size());
  Json config = read_json_object(copy.path() / "tokenizer_config.json");
  config["added_tokens_decoder"][std::to_string(next)] = {{"content", "<|audio|>"},
                                                          {"special", true}};
  write_file(copy.path() / "tokenizer_config.json", config.dump());
  const fs::path model = tune(copy.path(), with({{"steps", "1"}})).model;
  EXPECT_THAT(tokenizer_of(model).encode("<|audio|><|tool|>ritornello"),
              ElementsAre(next, next + 1, next + 2));
}

TEST_F(AddedTokens, AreTrainedResumedAndExported) {
  Flags flags = with({{"resume", "true"}, {"eval-data", scratch_ / "train.jsonl"}, {"steps", "6"}});
  const TrainResult whole = tune(untied_, flags);
  const std::string expected = read_file(whole.model / "model.safetensors");
  EXPECT_NEAR(loss_of(whole.model, {}, scratch_.path()), *whole.eval_loss, 1e-6);
  tune_until(2, untied_, flags);
  EXPECT_TRUE(read_file(train(options_for(untied_, flags)).model / "model.safetensors") ==
              expected);
  export_checkpoint({.run = out_, .out = scratch_ / "exported"});
  EXPECT_NEAR(loss_of(scratch_ / "exported", {}, scratch_.path()), *whole.eval_loss, 1e-6);

  write_file(scratch_ / "tokens.txt", "<|tool|>\nritornello\nmore\n");
  EXPECT_THAT(error_of([&] { train(options_for(untied_, flags)); }), HasSubstr("added tokens"));
}

TEST_F(AddedTokens, GoWithAnAdapterThatTrainsBothTables) {
  for (const fs::path& base : {tied_, untied_}) {
    Flags flags = with({{"lora-rank", "2"}, {"eval-data", scratch_ / "train.jsonl"}});
    EXPECT_THAT(error_of([&] { tune(base, flags); }),
                HasSubstr("--train-modules embed_tokens,lm_head"));
    flags["train-modules"] = "embed_tokens,lm_head";
    const TrainResult result = tune(base, flags);
    EXPECT_NEAR(loss_of(base, result.model, scratch_.path()), *result.eval_loss, 1e-5);
    const fs::path model = merged(base, result.model, DType::fp32);
    EXPECT_EQ(tokenizer_of(model).size(), tokenizer_of(base).size() + 2);
    EXPECT_NEAR(loss_of(model, {}, scratch_.path()), *result.eval_loss, 1e-5);
  }
}

TEST_F(AddedTokens, AreInWhatTokenizePrints) {
  const Arguments added = {"tokenize", "--add-tokens", scratch_ / "tokens.txt"};
  const std::int64_t known = tokenizer_of(tied_).size();
  const ModelCopy bare("qwen3_yarn");
  fs::remove(bare.path() / "config.json");
  for (const fs::path& model : {tied_, bare.path()}) {
    const Outcome text =
        run_rondo(added + Arguments{"--model", model, "--text", "ritornello<|tool|>"});
    ASSERT_EQ(text.status, 0) << text.err;
    EXPECT_EQ(Json::parse(text.out), Json({{"input_ids", {known + 1, known}}}));
  }

  const Arguments data = {"--data", scratch_ / "train.jsonl"};
  const Outcome rows = run_rondo(added + data + Arguments{"--model", tied_});
  ASSERT_EQ(rows.status, 0) << rows.err;
  const fs::path trained = tune(tied_, with({{"steps", "1"}})).model;
  EXPECT_EQ(rows.out, run_rondo(Arguments{"tokenize", "--model", trained} + data).out);
  EXPECT_NE(rows.out, run_rondo(Arguments{"tokenize", "--model", tied_} + data).out);
}

TEST_F(AddedTokens, ComeAsAJsonListOrAreRefusedWithTheCause) {
  const auto with_file = [&](const char* name, const std::string& text) {
    write_file(scratch_ / name, text);
    return tune(tied_, with({{"add-tokens", scratch_ / name}, {"steps", "1"}})).model;
  };
  EXPECT_EQ(tokenizer_of(with_file("a.json", R"(["two\nlines"])")).encode("two\nlines").size(), 1U);
  EXPECT_THAT(error_of([&] { with_file("b.json", "{\"a\": 1}"); }),
              HasSubstr("b.json: expected a list"));
  EXPECT_THAT(error_of([&] { with_file("c.txt", "\n \n"); }), HasSubstr("c.txt has 0 tokens"));
  EXPECT_THAT(error_of([&] { with_file("e.txt", "é\n"); }), HasSubstr("spells another token"));
  EXPECT_THAT(error_of([&] { with_file("d.txt", "caf\xE9\n"); }), HasSubstr("d.txt is not UTF-8"));
}

}  // namespace
}  // namespace rondo::test
