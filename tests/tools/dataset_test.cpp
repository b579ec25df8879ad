// What rows of each shape become, and how data sets are mixed and divided.

#include <fmt/format.h>
#include <sys/stat.h>

#include <thread>

#include "rondo/core/json.h"
#include "rondo/tests/tools/reading.h"
#include "rondo/tools/data/batch_order.h"

namespace rondo::test {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;

const std::string kChat =
    R"({"messages": [{"role": "user", "content": "Q1"}, {"role": "assistant", "content": "A1"},)"
    R"( {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"}]})"
    "\n";

class DatasetTest : public Reading {
 protected:
  /// Makes the model folder one that has the tokenizer and nothing else.
  void use_bare_tokenizer() {
    copy_file(options_.model_dir / "tokenizer.json", folder_ / "tokenizer.json");
    options_.model_dir = folder_.path();
  }

  /// A row of one token for each number, and a label after it.
  static std::string numbered(int first, int count) {
    std::string rows;
    for (int i = first; i < first + count; ++i)
      rows += fmt::format("{{\"input_ids\": [{}, 0]}}\n", i);
    return rows;
  }
};

TEST_F(DatasetTest, UsesIdsAsTheyAreWithNoTokenizer) {
  options_.model_dir = folder_ / "absent";
  const Dataset data = read(R"({"input_ids": [0, 299, 7], "labels": [5, -100, 8], "text": null}
                               {"input_ids": [1, 2, 3, 4], "attention_mask": [1, 1, 1, 1]})");
  ASSERT_EQ(data.size(), 2);
  EXPECT_EQ(to_vector(data[0].input_ids), (Ids{0, 299, 7}));
  EXPECT_EQ(to_vector(data[0].labels), (Ids{5, -100, 8}));
  EXPECT_EQ(to_vector(data[1].labels), (Ids{1, 2, 3, 4}));
  EXPECT_EQ(data.summary().tokens, 7);
  EXPECT_EQ(data.summary().label_tokens, 4);
  EXPECT_EQ(data.summary().longest, 4);
  EXPECT_FALSE(data.end_of_turn_id());
  EXPECT_THAT(warnings_, ElementsAre());
}

TEST_F(DatasetTest, TextHasOneBosAndOneEos) {
  const Dataset data = read(R"({"text": "the end"}
                               {"text": "<|begin|>the end<|im_end|>"})");
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(text_of(data[i].input_ids), "<|begin|>the end<|im_end|>");
    EXPECT_EQ(to_vector(data[i].labels), to_vector(data[i].input_ids));
  }
  EXPECT_FALSE(data.end_of_turn_id());
}

TEST_F(DatasetTest, LabelsTheChosenTurns) {
  const std::string whole =
      "<|begin|><|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n"
      "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\nA2<|im_end|>\n";
  for (const auto& [train_on, labels] :
       {std::pair(TrainOn::assistant, "A1<|im_end|>A2<|im_end|>"s),
        std::pair(TrainOn::last, "A2<|im_end|>"s), std::pair(TrainOn::all, whole)}) {
    options_.train_on = train_on;
    const Dataset data = read(kChat);
    const Row row = data[0];
    EXPECT_EQ(text_of(row.input_ids), whole);
    EXPECT_EQ(text_of(row.labels), labels);
    for (std::size_t i = 0; i < row.labels.size(); ++i) {
      EXPECT_TRUE(row.labels[i] == -100 || row.labels[i] == row.input_ids[i]);
    }
    EXPECT_EQ(data.end_of_turn_id(), tokenizer_.token_id("<|im_end|>"));
  }
}

TEST_F(DatasetTest, OnlyConversationsNeedATemplate) {
  use_bare_tokenizer();
  EXPECT_THAT(error(R"({"text": "a"})"), HasSubstr("Set `eos_token`"));
  write_file(folder_ / "config.json", R"({"eos_token_id": [299, 3]})");
  EXPECT_EQ(text_of(read(R"({"text": "a"})")[0].input_ids), "<|begin|>a<|im_end|>");
  EXPECT_THAT(error("{\"text\": \"a\"}\n" + kChat),
              HasSubstr("line 2: conversations need a chat template"));
}

TEST_F(DatasetTest, GivesTheTemplateTheCallersDate) {
  use_bare_tokenizer();
  write_file(folder_ / "chat_template.jinja",
             "{{ strftime_now('%Y-%m ') }}{% for m in messages %}{{ m.content }}{% endfor %}");
  options_.read.template_time = 1'000'000'000;
  EXPECT_EQ(text_of(read(kChat)[0].input_ids), "2001-09 Q1A1Q2A2");
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("may not learn to stop")));
}

TEST_F(DatasetTest, CountsRowsThatAreCutOrHaveNoLabels) {
  options_.max_length = 3;
  const Dataset data = read(R"({"input_ids": [1, 2, 3]}
      {"input_ids": [1, 2, 3, 4, 5], "labels": [1, -100, -100, 4, 5]}
      {"input_ids": [1, 2, 3, 4]}
      {"input_ids": [1]})");
  EXPECT_EQ(to_vector(data[2].input_ids), (Ids{1, 2, 3}));
  const DataSummary& summary = data.summary();
  EXPECT_EQ((std::vector{summary.rows, summary.tokens, summary.label_tokens, summary.rows_cut,
                         summary.rows_without_labels, summary.longest}),
            (std::vector<std::int64_t>{4, 10, 4, 2, 2, 3}));
  EXPECT_THAT(warnings_,
              ElementsAre(HasSubstr("2 of 4 rows cut at --max-length 3; the longest has 5 tokens"),
                          HasSubstr("1 of 4 rows left with no label tokens by --max-length 3"),
                          HasSubstr("(first at line 4)")));
  EXPECT_EQ(read(R"({"messages": [{"role": "user", "content": "Q"}]})").summary().label_tokens, 0);
}

TEST_F(DatasetTest, WarnsOfWhatIsNotUsed) {
  read(kChat + R"({"messages": [{"role": "assistant", "content": "A", "thinking": "T", )"
               R"("weight": 1}], "source": "S"})");
  EXPECT_THAT(warnings_,
              ElementsAre(HasSubstr("1 of 2 rows with `thinking`, which the chat template ignores"),
                          HasSubstr("field `source`, which is not used (first at line 2)")));
}

TEST_F(DatasetTest, ReadsFilesAsPeopleSaveThem) {
  const std::string first = R"({"input_ids": [1, 2]})";
  const std::string second = R"({"input_ids": [3]})";
  const std::string bom = "\xEF\xBB\xBF";
  const std::string files[] = {bom + first + "\r\n" + second + "\r\n", first + "\r" + second,
                               "\n" + first + "\n \t\n\n" + second + "\n\n",
                               first + "\n" + bom + second};
  for (const std::string& contents : files) {
    const Dataset data = read(contents);
    ASSERT_EQ(data.size(), 2);
    EXPECT_EQ(to_vector(data[0].input_ids), (Ids{1, 2}));
    EXPECT_EQ(to_vector(data[1].input_ids), (Ids{3}));
  }
  EXPECT_THAT(error(first + "\r\n\r\n{}"), HasSubstr("line 3: "));
}

TEST_F(DatasetTest, KeepsOrderThroughAPipeAndAcrossBatches) {
  constexpr int kRows = 3000;
  std::string contents;
  for (int i = 0; i < kRows; ++i) {
    contents += "{\"input_ids\": [" + std::to_string(i) + "]" + std::string(3000, ' ') + "}\r\n";
  }
  options_.vocab_size = kRows;
  const auto pipe = folder_ / "pipe";
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  const std::jthread writer([&] { File::append(pipe).write(contents); });
  const Dataset data = read_dataset(pipe, options_, {});
  ASSERT_EQ(data.size(), kRows);
  for (int i = 0; i < kRows; ++i) ASSERT_EQ(to_vector(data[i].input_ids), Ids{i});

  options_.vocab_size = 2000;  // so every line from 2001 on is bad
  EXPECT_THAT(error(contents), HasSubstr("line 2001: "));
}

TEST_F(DatasetTest, NamesTheLineAndFieldOfABadRow) {
  const auto message = [](const std::string& fields) {
    return R"({"messages": [{"role": "user", "content": "Q"}, {)" + fields + "}]}";
  };
  const std::string answer = R"("role": "assistant", "content": "A", )";
  const std::pair<std::string, std::string> cases[] = {
      {R"({"text": "a")", "not valid JSON: parse error at column 13"},
      {"{\"text\": \"caf\xE9\"}", "the text is not UTF-8"},
      {"[1]", "expected an object, found [1]"},
      {R"({"prompt": "a", "text": null})",
       "the row has `prompt`, `text` (empty). Expected `messages`"},
      {R"({"text": "a", "messages": [{}]})", "the row has both `messages` and `text`"},
      {R"({"text": ["a"]})", "`text`: expected a string"},
      {R"({"text": "a", "labels": [1]})", "`labels` go with `input_ids`"},
      {R"({"text": "a", "weight": 0.5})", "`weight`: expected 0 or 1, found 0.5"},
      {R"({"text": "a", "loss_mask": [0]})", "`loss_mask`: a mask goes with `input_ids`"},
      {R"({"Text": "a", "TEXT": "b"})", "the row has both `Text` and `TEXT`"},
      {R"({"instruction": "a", "output": {"b": 1}})",
       "`output`: expected a string, found {\"b\":1}"},
      {R"({"query": "a", "response": "b", "history": ["c"]})", "`history`: expected a list of ["},
      {R"({"conversations": [{"from": "me", "value": "a"}]})", "`conversations[0].from`: expected"},
      {R"({"input_ids": [1, 0, 2], "attention_mask": [1, 0, 1]})",
       "`attention_mask`: expected one run"},
      {R"({"input_ids": [1, 0], "loss_mask": [1]})", "`loss_mask`: expected a 0 or a 1 for each"},
      {R"({"input_ids": []})", "`input_ids`: expected a list of one or more integers"},
      {R"({"input_ids": [1, 2.5]})", "`input_ids[1]`: expected an integer, found 2.5"},
      {R"({"input_ids": ["1"]})", "`input_ids[0]`: expected an integer"},
      {R"({"input_ids": [300]})", "`input_ids[0]`: 300 is out of range"},
      {R"({"input_ids": [-100]})", "`input_ids[0]`: -100 is out of range"},
      {R"({"input_ids": [4294967297]})", "`input_ids[0]`: 4294967297 is out of range"},
      {R"({"input_ids": [1], "labels": [-1]})", "`labels[0]`: -1 is out of range"},
      {R"({"input_ids": [1, 2], "labels": [2]})", "`labels` has 1 items and `input_ids` has 2"},
      {R"({"messages": []})", "`messages`: expected a list of objects"},
      {R"({"messages": ["hi"]})", "`messages[0]`: expected an object with `role` and `content`"},
      {R"({"messages": [{}], "tools": "[{"})", "`tools`: not valid JSON"},
      {message(R"("role": "assistant", "value": "A")"), "`messages[1]`: expected an object with"},
      {message(R"("role": "narrator", "content": "A")"), "`messages[1].role`: expected \"system\""},
      {message(R"("role": "assistant", "content": null)"),
       "`messages[1].content`: expected a string, found null"},
      {message(R"("role": "assistant", "content": {"a": 1})"),
       "`messages[1].content`: expected a string"},
      {message(answer + R"("weight": 2)"), "`messages[1].weight`: expected 0 or 1"},
      {message(R"("role": "user", "content": [{"type": "image"}])"),
       "`messages[1].content[0]`: expected a part"},
      {message(answer + R"("tool_calls": [3])"), "`messages[1].tool_calls[0]`: expected an object"},
      {message(answer + R"("tool_calls": [{"name": "f", "arguments": "{"}])"),
       "`messages[1].tool_calls[0].arguments`: not valid JSON"},
  };
  for (const auto& [row, expected] : cases) {
    EXPECT_THAT(error(kChat + row), testing::StartsWith(file_.string() + ", line 2: " + expected));
  }
}

TEST_F(DatasetTest, RefusesATokenizerLargerThanTheModel) {
  options_.vocab_size = 299;
  EXPECT_THAT(error(kChat), HasSubstr("line 1: `messages`: the token '<|im_end|>' has id 299"));
  EXPECT_THAT(error(R"({"text": "a"})"), HasSubstr("line 1: `text`: the token '<|im_end|>'"));
}

TEST_F(DatasetTest, RecognisesEachShapeOfOneExchange) {
  const char* rows[] = {
      R"({"messages": [{"role": "Human", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}, {"role": "assistant", "content": "c"}], "prompt": null})",
      R"({"messages": "[{\"role\": \"user\", \"content\": \"ab\"}, {\"role\": \"model\", \"content\": \"c\"}]"})",
      R"({"conversations": [{"from": "human", "value": "ab"}, {"from": "gpt", "value": "c", "weight": null}], "tools": "[]"})",
      R"({"instruction": "ab", "input": "", "output": "c", "system": null, "history": []})",
      R"({"instruction": "", "input": "ab", "output": "c", "text": null})",
      R"({"question": "ab", "answer": "c"})",
      R"({"prompt": "ab", "response": "c"})",
      R"({"input": "ab", "output": "c"})",
      R"({"prompt": [{"role": "user", "content": "ab"}], "completion": [{"role": "assistant", "content": "c"}]})"};
  for (const char* row : rows) {
    EXPECT_THAT(shown(read(row)), ElementsAre(exchange("ab", "c"))) << row;
    EXPECT_THAT(warnings_, ElementsAre()) << row;
  }
  EXPECT_THAT(
      shown(read(
          R"({"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 5})")),
      ElementsAre("<system\ns>\n" + exchange("a", "b") + exchange("c\n\nd", "5")));
}

TEST_F(DatasetTest, TakesTheColumnsThatAreNamed) {
  const std::string row = R"({"Frage": "a", "answer": "b", "text": "c", "body": "d"})";
  EXPECT_THAT(shown(read(row)), ElementsAre("[c>]"));
  options_.read.columns = {{"question", "frage"}};
  EXPECT_THAT(shown(read(row)), ElementsAre(exchange("a", "b")));
  options_.read.columns = {{"text", "body"}};
  EXPECT_THAT(shown(read(row)), ElementsAre("[d>]"));
  options_.read.columns = {{"prompt", "Frage"}, {"completion", "answer"}};
  EXPECT_THAT(shown(read(row)), ElementsAre("a[b>]"));
  options_.read.columns = {{"text", "bdy"}};
  EXPECT_THAT(error(row), HasSubstr("no row has the column `bdy`"));
  options_.read.columns = {{"body", "text"}};
  EXPECT_THAT(error(row), HasSubstr("there is no field `body`"));
}

TEST_F(DatasetTest, LabelsATokenThatIsPartlyCompletion) {
  const Ids word = tokenizer_.encode(" the");
  ASSERT_EQ(word.size(), 1);
  EXPECT_THAT(shown(read(R"({"prompt": "say t", "completion": "he"})")), ElementsAre("say[ the>]"));
  options_.train_on = TrainOn::all;
  EXPECT_THAT(shown(read(R"({"prompt": "say t", "completion": "he"})")), ElementsAre("[say the>]"));
}

TEST_F(DatasetTest, LeavesOutWhatIsMaskedOrHasNoWeight) {
  const std::string chat =
      R"({"messages": [{"role": "user", "content": "Q1"}, {"role": "assistant", "content": "A1"},)"
      R"( {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2", "weight": 0}]})";
  EXPECT_THAT(shown(read(chat)),
              ElementsAre(exchange("Q1", "A1") + "<user\nQ2>\n<assistant\nA2>\n"));
  options_.train_on = TrainOn::last;
  EXPECT_THAT(shown(read(chat)), ElementsAre(exchange("Q1", "A1")));
  const Dataset data = read(
      R"({"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1]}
      {"text": "a", "weight": 0}
      {"text": ""})");
  ASSERT_EQ(data.size(), 1);
  EXPECT_EQ(to_vector(data[0].input_ids), (Ids{5, 6, 7}));
  EXPECT_EQ(to_vector(data[0].labels), (Ids{-100, -100, 7}));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("`text` is empty"), HasSubstr("`weight` is 0")));
}

TEST_F(DatasetTest, SplitsALongDocumentSoThatEachTokenIsPredictedOnce) {
  const std::string row = R"({"text": "a long document, in which the quick brown fox jumps"})";
  const Ids whole = to_vector(read(row)[0].input_ids);
  for (options_.max_length = 2; options_.max_length < std::ssize(whole); ++options_.max_length) {
    const Dataset data = read(row);
    Ids joined = {whole[0]};
    for (std::int64_t i = 0; i < data.size(); ++i) {
      EXPECT_EQ(data[i].input_ids[0], joined.back());
      joined.insert(joined.end(), data[i].labels.begin() + 1, data[i].labels.end());
    }
    EXPECT_EQ(joined, whole);
    EXPECT_EQ(data.summary().longest, options_.max_length);
    EXPECT_EQ(data.summary().rows_cut + data.summary().rows_without_labels, 0);
  }
}

TEST_F(DatasetTest, PassesArgumentsToATemplateOfOnesOwn) {
  options_.read.chat_template =
      put("own.jinja",
          "\xEF\xBB\xBF{{ 'off' if think is false else think }}\r\n{% for m in messages "
          "%}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}");
  const std::string row = R"({"question": "a", "answer": "b")";
  options_.read.template_args = {{"think", "false"}, {"thnk", "1"}};
  EXPECT_THAT(shown(read(row + "}\n" + row + R"(, "chat_template_kwargs": {"think": "hard"}})")),
              ElementsAre("off\n<a><[b>]", "hard\n<a><[b>]"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("`thnk`, which the chat template never reads")));
  options_.read.template_args = {{"messages", "[]"}};
  EXPECT_THAT(error(row + '}'), HasSubstr("Rondo sets it"));
}

TEST_F(DatasetTest, TrainsEachOfQwen3sAnswersAsItIsServed) {
  options_.read.chat_template = shared_dir() / "reference/text/templates/qwen3.jinja";
  SKIP_WITHOUT(options_.read.chat_template);
  const std::string chat =
      R"({"messages": [{"role": "user", "content": "Q1"},)"
      R"( {"role": "assistant", "content": [{"type": "thinking", "thinking": "T1"}, {"type": "text", "text": "A1"}]},)"
      R"( {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"}]})";
  const std::string empty = "<think>\n\n</think>\n\n";
  const std::string earlier = "<user\nQ1>\n<assistant\nA1>\n";
  EXPECT_THAT(shown(read(chat)), ElementsAre(exchange("Q1", "A1") + exchange("Q2", empty + "A2")));
  options_.read.split_turns = true;
  EXPECT_THAT(shown(read(chat)), ElementsAre(exchange("Q1", "<think>\nT1\n</think>\n\nA1"),
                                             earlier + exchange("Q2", empty + "A2")));
  options_.read.template_args = {{"enable_thinking", "false"}};
  EXPECT_EQ(shown(read(chat))[1], earlier + "<user\nQ2>\n<assistant\n" + empty + "[A2>]\n");

  const std::string call = R"({"name": "f", "arguments": {"z": 1, "a": 2}})";
  const Json sharegpt = {{"conversations",
                          {{{"from", "human"}, {"value", "Q"}},
                           {{"from", "function_call"}, {"value", call}},
                           {{"from", "observation"}, {"value", "R"}},
                           {{"from", "gpt"}, {"value", "A"}}}},
                         {"tools", R"([{"name": "f"}])"}};
  options_.read.split_turns = false;
  EXPECT_THAT(shown(read(sharegpt.dump()))[0],
              testing::AllOf(HasSubstr(R"({"type": "function", "function": {"name": "f"}})"),
                             HasSubstr("[<tool_call>\n" + call +
                                       "\n</tool_call>>]\n<user\n<tool_response>\nR\n")));
}

TEST_F(DatasetTest, MixesPartsByTheirWeightsAndReachesEveryRow) {
  const Dataset data = read_source({.file = put("a.jsonl", numbered(0, 3)),
                                    .weight = 2,
                                    .more = {{put("b.jsonl", numbered(10, 8)), 0.25}}});
  BatchOrder order(data, 8, 1);
  EXPECT_EQ(order.count_batches(4), 4);
  std::map<int, int> counts;
  for (int epoch = 0; epoch < 4; ++epoch) {
    for (const Row& row : order.next()) ++counts[row.input_ids[0]];
    EXPECT_EQ(counts[0], 2 * (epoch + 1));
  }
  ASSERT_EQ(counts.size(), 11);
  for (const auto& [id, count] : counts) EXPECT_EQ(count, id < 10 ? 8 : 1) << id;
}

TEST_F(DatasetTest, HoldsOutWholeRowsAndNoneTwice) {
  options_.max_length = 4;
  std::string rows;
  for (char letter = 'A'; letter < 'U'; ++letter)
    rows += fmt::format("{{\"text\": \"{}\"}}\n", std::string(12, letter));
  Dataset data = read(rows);
  const std::int64_t pieces = data.size();
  const Dataset held = data.hold_out(0.25);
  const auto letters = [&](const Dataset& side) {
    std::set<char> found;
    for (const std::string& text : shown(side)) found.insert(text[1]);
    return found;
  };
  EXPECT_EQ(held.size(), pieces / 4);
  EXPECT_EQ(data.size(), pieces - held.size());
  EXPECT_EQ(letters(held).size(), 5);
  EXPECT_EQ(letters(data).size(), 15);
}

}  // namespace
}  // namespace rondo::test
