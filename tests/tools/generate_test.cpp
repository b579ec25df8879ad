#include <fmt/format.h>
#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/train/c_api.h"
#include "rondo/tools/train/generator.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using Ids = std::vector<std::int32_t>;

fs::path family(const std::string& name) { return fixtures_dir() / "families" / name; }
Json greedy_of(const std::string& name) {
  return read_json_object(family(name) / "expected.json")["greedy"];
}

GenerateOptions sixteen_of(const fs::path& model) {
  return {.job = {.model = model, .dtype = DType::fp32, .runtime = {"cpu"}},
          .max_new_tokens = 16,
          .ignore_eos = true};
}

TEST(Generate, GivesTransformersIdsForABatchOfTextsAndConversations) {
  for (const char* name : {"llama2", "yi", "mistral", "qwen3_mixed", "gpt_oss_idle"}) {
    const Json greedy = greedy_of(name);
    GenerateOptions options = sixteen_of(family(name));
    Json answered = greedy["messages"];
    answered.push_back({{"role", "assistant"}, {"content", "left out"}});
    for (const Json& row :
         {Json{{"messages", greedy["messages"]}}, Json{{"Prompt", greedy["prompt"]}},
          Json{{"messages", answered}}, Json{{"input_ids", greedy["prompt_ids"]}}})
      options.job.rows.add_json(row.dump());
    options.job.batch_size = 3;
    const std::vector<Generation> results = generate(options);
    ASSERT_EQ(results.size(), 4U);
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(results[i].index, i);
      EXPECT_EQ(results[i].prompt_tokens, greedy[i % 2 == 0 ? "message_ids" : "prompt_ids"].size());
      EXPECT_EQ(Json(results[i].ids), greedy[i % 2 == 0 ? "answer_ids" : "new_ids"]) << name << i;
    }
    options.repetition_penalty = 3;
    EXPECT_EQ(Json(generate(options).at(1).ids), greedy["with_penalty_3"]) << name;
  }
}

TEST(Generate, EndsEachRowAtItsOwnStopToken) {
  const ModelCopy model("../families/mistral");
  const Json greedy = greedy_of("mistral");
  const Ids first = greedy["new_ids"];
  const Ids second = greedy["answer_ids"];
  write_file(model.path() / "generation_config.json",
             Json{{"eos_token_id", {9999, first[3]}}}.dump());
  GenerateOptions options = sixteen_of(model.path());
  options.ignore_eos = false;
  options.job.rows.add_tokens(greedy["message_ids"].get<Ids>());
  options.job.rows.add_tokens(greedy["prompt_ids"].get<Ids>());
  std::vector<std::int64_t> order;
  options.on_result = [&](const Generation& result) { order.push_back(result.index); };
  const std::vector<Generation> results = generate(options);
  ASSERT_EQ(std::ranges::count(second, first[3]), 0);
  EXPECT_EQ(results[0].ids, second);
  EXPECT_FALSE(results[0].has_stopped);
  EXPECT_EQ(results[1].ids, Ids(first.begin(), std::ranges::find(first, first[3]) + 1));
  EXPECT_TRUE(results[1].has_stopped);
  EXPECT_THAT(order, testing::ElementsAre(0, 1));
}

TEST(Generate, SamplesBySeedAndRowAndStreamsWholeCharacters) {
  const ModelCopy model("qwen3_yarn");
  write_file(model.path() / "generation_config.json",
             R"({"do_sample": true, "temperature": 9, "top_k": 0})");
  GenerateOptions options = sixteen_of(model.path());
  options.max_new_tokens = 100;
  for (int i = 0; i < 3; ++i) options.job.rows.add_text("the");
  std::map<std::int64_t, std::string> streamed;
  options.on_text = [&](std::int64_t index, std::string_view piece) {
    EXPECT_NO_THROW((void)Json(piece).dump());
    streamed[index] += piece;
  };
  const std::vector<Generation> results = generate(options);
  const Tokenizer tokenizer = Tokenizer::load(model.path() / "tokenizer.json");
  bool has_split_character = false;
  for (const Generation& result : results) {
    EXPECT_EQ(streamed[result.index], result.text);
    EXPECT_EQ(result.text, tokenizer.decode(result.ids));
    std::string one_by_one;
    for (const std::int32_t id : result.ids) one_by_one += tokenizer.decode({&id, 1});
    has_split_character |= one_by_one != result.text;
  }
  EXPECT_TRUE(has_split_character);
  EXPECT_NE(results[0].ids, results[1].ids);
  options.job.batch_size = 1;
  EXPECT_EQ(generate(options).at(2).ids, results[2].ids);
  options.seed = 1;
  EXPECT_NE(generate(options).at(2).ids, results[2].ids);
}

class GenerateOn : public OnEachDevice {};

TEST_P(GenerateOn, ADeviceThatIsSmallerThanTheModel) {
  const ModelCopy model("../families/qwen3_mixed");
  model.patch_config(
      {{"num_hidden_layers", 8}, {"moe_intermediate_size", 64}, {"initializer_range", 0.3}});
  const CausalLm loaded =
      load_causal_lm(model.path(), {.dtype = DType::bf16, .from_scratch = true});
  std::string log;
  const auto ids_within = [&](std::size_t cap) {
    log.clear();
    return generate(
               loaded,
               {.job = {.runtime = {GetParam(), cap}}, .input_ids = {7, 8, 9}, .max_new_tokens = 4},
               {.info = [&](std::string_view text) { log += text; }})
        .at(0)
        .ids;
  };
  const Ids expected = ids_within(1 << 20);
  EXPECT_THAT(log, testing::Not(HasSubstr("go up for each token")));
  for (const std::size_t cap : {130 << 10, 220 << 10}) {
    EXPECT_EQ(ids_within(cap), expected);
    EXPECT_THAT(log, HasSubstr("go up for each token"));
  }
  EXPECT_THAT(error_of([&] { ids_within(60 << 10); }), HasSubstr("allow more memory"));
}

INSTANTIATE_ON_EACH_DEVICE(GenerateOn);

TEST(Generate, HalvesABatchWhoseCacheDoesNotFit) {
  GenerateOptions options = sixteen_of(family("mistral"));
  const Json greedy = greedy_of("mistral");
  for (int i = 0; i < 16; ++i) options.job.rows.add_tokens(greedy["prompt_ids"].get<Ids>());
  options.job.runtime.device_memory = 150 << 10;
  std::string log;
  for (const Generation& result :
       generate(options, {.info = [&](std::string_view text) { log += text; }}))
    EXPECT_EQ(Json(result.ids), greedy["new_ids"]);
  EXPECT_THAT(log, HasSubstr("to fit in memory"));
}

TEST(Generate, WithAnAdapterAsWithTheMergedModel) {
  const TempDir merged;
  const fs::path base = family("gpt_oss_idle");
  merge_adapter({base, base / "adapter", merged.path(), DType::fp32});
  GenerateOptions options = sixteen_of(merged.path());
  options.prompt = greedy_of("gpt_oss_idle")["prompt"];
  const Ids expected = generate(options).at(0).ids;
  EXPECT_NE(Json(expected), greedy_of("gpt_oss_idle")["new_ids"]);
  options.job.model = base;
  options.job.adapter = base / "adapter";
  EXPECT_EQ(generate(options).at(0).ids, expected);
}

TEST(Generate, LeavesNoPartOfAPromptOutAndNoAnswerIn) {
  std::string warnings;
  const auto length = [&](const char* row, const std::string& system = {}) {
    GenerateOptions options = sixteen_of(family("llama2"));
    options.job.rows.add_json(row);
    options.system = system;
    options.max_new_tokens = 1;
    return generate(options, {.warning = [&](auto text) { warnings += text; }})[0].prompt_tokens;
  };
  const std::int64_t asked = length(R"({"question": "Hello"})");
  EXPECT_EQ(length(R"({"prompt": "Hello", "response": null})"), asked);
  EXPECT_EQ(length(R"({"prompt": "Hello", "context": "a b c"})"),
            length(R"({"question": "Hello\n\na b c"})"));
  EXPECT_EQ(length(R"({"prompt": 42, "system": ""})", "Be brief"),
            length(R"({"prompt": "42", "system": "Be brief"})"));
  EXPECT_EQ(warnings, "");
  EXPECT_EQ(length(R"({"instruction": "Hello", "output": "A", "text": "Hello A", "id": 1})"),
            asked);
  EXPECT_THAT(warnings, testing::AllOf(HasSubstr("`text`"), HasSubstr("`id`")));
  EXPECT_THROW(length(R"({"input_ids": [1]})", "Be brief"), InputError);

  const TempDir scratch;
  write_file(scratch / "prompts.txt", "One\nTwo\nThree\n");
  const Outcome outcome = run_rondo({"generate", "--model", family("llama2"), "--devices", "cpu",
                                     "--data", scratch / "prompts.txt", "--max-new-tokens", "1"});
  EXPECT_EQ(std::ranges::count(outcome.out, '\n'), 3) << outcome.err;
}

TEST(Generate, FromTheCommandLine) {
  const Json greedy = greedy_of("yi");
  const auto run = [](const Arguments& more) {
    return run_rondo(Arguments{"generate", "--model", family("yi"), "--devices", "cpu",
                               "--max-new-tokens", "16", "--ignore-eos"} +
                     more);
  };
  const Json result =
      Json::parse(run({"--prompt", greedy["prompt"], "--temperature", "0", "--json"}).out);
  EXPECT_EQ(result["ids"], greedy["new_ids"]);
  EXPECT_EQ(result["finish_reason"], "length");
  const std::string ids = fmt::format("{}", fmt::join(greedy["prompt_ids"].get<Ids>(), ","));
  EXPECT_EQ(run({"--input-ids", ids}).out, result["text"].get<std::string>() + '\n');

  const TempDir folder;
  write_file(folder / "questions.csv", "id;Question\r\n1;\"one; two\"\r\n");
  write_file(
      folder / "rows.jsonl",
      R"({"messages": [{"role": "system", "content": "end"}, {"role": "user", "content": "one; two"}]})");
  const Json answer = Json::parse(run({"--data", folder / "rows.jsonl"}).out);
  EXPECT_EQ(answer["index"], 0);
  EXPECT_EQ(Json::parse(run({"--data", folder / "questions.csv", "--system", "end"}).out), answer);
  EXPECT_EQ(Json::parse(run({"--prompt", "one; two", "--system", "end", "--json"}).out)["ids"],
            answer["ids"]);

  write_file(folder / "rows.jsonl", "{\"text\": \"\"}\n{\"text\": \"one\"}");
  EXPECT_EQ(Json::parse(run({"--data", folder / "rows.jsonl", "--skip-bad-rows"}).out)["index"], 1);
  const std::pair<Arguments, const char*> refusals[] = {
      {{}, "give one of"},
      {{"--prompt", "a", "--input-ids", "1"}, "give one of"},
      {{"--input-ids", "1,344"}, "out of range"},
      {{"--input-ids", "1,x"}, "expected a whole number"},
      {{"--prompt", "\xFF"}, "not UTF-8"},
      {{"--prompt", "a", "--top-p", "0"}, "--top-p"},
      {{"--prompt", "a", "--temperature", "-1"}, "--temperature"},
      {{"--data", folder / "rows.jsonl"}, "rows.jsonl, line 1: the row has no prompt"}};
  for (const auto& [flags, cause] : refusals) {
    const Outcome outcome = run(flags);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
}

TEST(Generate, ThroughTheCApiBeforeAndAfterTrainingAnAdapter) {
  struct Seen {
    Ids ids;
    std::string text, streamed;
  } seen;
  const Json greedy = greedy_of("llama2");
  const TempDir out;
  rondo_options* options = nullptr;
  rondo_model* model = nullptr;
  ASSERT_EQ(rondo_options_create(&options), RONDO_OK);
  for (const auto& [name, value] :
       std::map<std::string, std::string>{{"devices", "cpu"},
                                          {"lora-rank", "4"},
                                          {"lr", "0.1"},
                                          {"data", family("llama2") / "train.jsonl"},
                                          {"prompt", greedy["prompt"]},
                                          {"max-new-tokens", "16"},
                                          {"ignore-eos", "true"}})
    ASSERT_EQ(rondo_options_set(options, name.c_str(), value.c_str()), RONDO_OK) << name;
  rondo_options_on_text(
      options,
      [](void* user, int64_t, const char* piece, size_t size) {
        static_cast<Seen*>(user)->streamed.append(piece, size);
      },
      &seen);
  rondo_options_on_generation(
      options,
      [](void* user, const rondo_generation* result) {
        static_cast<Seen*>(user)->ids.assign(result->ids, result->ids + result->id_count);
        static_cast<Seen*>(user)->text.assign(result->text, result->text_size);
      },
      &seen);
  ASSERT_EQ(rondo_load(family("llama2").c_str(), options, &model), RONDO_OK);
  EXPECT_EQ(rondo_generate(model, options), RONDO_OK) << rondo_last_error();
  EXPECT_EQ(Json(seen.ids), greedy["new_ids"]);
  EXPECT_EQ(seen.streamed, seen.text);

  EXPECT_EQ(rondo_train(model, options, nullptr), RONDO_OK) << rondo_last_error();
  EXPECT_EQ(rondo_generate(model, options), RONDO_OK);
  EXPECT_NE(Json(seen.ids), greedy["new_ids"]);
  EXPECT_EQ(rondo_save(model, out.path().c_str(), options), RONDO_OK);
  GenerateOptions saved = sixteen_of(family("llama2"));
  saved.prompt = greedy["prompt"];
  saved.job.adapter = out.path();
  EXPECT_EQ(generate(saved).at(0).ids, seen.ids);

  rondo_options_should_stop(
      options, [](void* user) -> int32_t { return !static_cast<Seen*>(user)->streamed.empty(); },
      &seen);
  seen = {};
  EXPECT_EQ(rondo_generate(model, options), RONDO_CANCELLED);
  rondo_model_free(model);
  rondo_options_free(options);
}

}  // namespace
}  // namespace rondo::test
