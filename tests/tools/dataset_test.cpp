#include "rondo/tools/data/dataset.h"

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <thread>

#include "rondo/core/file.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/tests/support/paths.h"

namespace rondo {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using Ids = std::vector<std::int32_t>;

const std::string kChat =
    R"({"messages": [{"role": "user", "content": "Q1"}, {"role": "assistant", "content": "A1"},)"
    R"( {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"}]})"
    "\n";

Ids to_vector(std::span<const std::int32_t> ids) { return {ids.begin(), ids.end()}; }

class DatasetTest : public testing::Test {
 protected:
  Dataset read(std::string_view contents) {
    write_file(file_, contents);
    warnings_.clear();
    return read_dataset(file_, options_,
                        {.warning = [&](std::string_view text) { warnings_.emplace_back(text); }});
  }

  std::string error(std::string_view contents) {
    return test::error_of([&] { read(contents); });
  }

  /// The text of tokens or labels, without the ignored ones.
  std::string text_of(std::span<const std::int32_t> ids) const {
    Ids kept = to_vector(ids);
    std::erase(kept, -100);
    return tokenizer_.decode(kept);
  }

  /// Makes the model folder one that has the tokenizer and nothing else.
  void use_bare_tokenizer() {
    copy_file(options_.model_dir / "tokenizer.json", folder_ / "tokenizer.json");
    options_.model_dir = folder_.path();
  }

  test::TempDir folder_;
  std::filesystem::path file_ = folder_ / "rows.jsonl";
  // Both its template and its tokenizer add BOS.
  DataOptions options_{.model_dir = test::fixtures_dir() / "models/llama_bias",
                       .vocab_size = 300,
                       .max_length = 100};
  Tokenizer tokenizer_ = Tokenizer::load(options_.model_dir / "tokenizer.json");
  std::vector<std::string> warnings_;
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
  options_.now = 1'000'000'000;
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
               R"("weight": 1}], "system": "S"})");
  EXPECT_THAT(warnings_,
              ElementsAre(HasSubstr("1 of 2 rows with `thinking`, which the chat template ignores"),
                          HasSubstr("field `system`, which is not used (first at line 2)")));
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
      {"{\"text\": \"caf\xE9\"}", "the line is not UTF-8"},
      {"[1]", "expected an object, found [1]"},
      {R"({"prompt": "a", "text": null})",
       "expected `messages`, `text` or `input_ids`, found `prompt`, `text` (null)"},
      {R"({"text": "a", "messages": []})", "the row has both `messages` and `text`"},
      {R"({"text": ["a"]})", "`text`: expected a string"},
      {R"({"text": "a", "labels": [1]})", "`labels` go with `input_ids`"},
      {R"({"text": "a", "weight": 0})", "`weight`: masks and weights are not supported"},
      {R"({"input_ids": [1, 0], "attention_mask": [1, 0]})", "`attention_mask`: masks"},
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
      {message(R"("role": "human", "content": "A")"), "`messages[1].role`: expected \"system\""},
      {message(R"("role": "assistant", "content": null)"),
       "`messages[1].content`: expected a string, found null"},
      {message(R"("role": "assistant", "content": {"a": 1})"),
       "`messages[1].content`: expected a string"},
      {message(answer + R"("weight": 0)"), "`messages[1].weight`: weighting or masking"},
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

TEST_F(DatasetTest, NamesOtherFormats) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "the file is empty"},
      {"\n \r\n", "the file is empty"},
      {" [{\"text\": \"a\"}]", "a JSON array. Expected JSONL in UTF-8"},
      {"{\n  \"text\": \"a\"\n}", "spread over several lines"},
      {"prompt,answer\r\na,b", "CSV"},
      {"// rows\n{}", "starts with a comment"},
      {"Once upon a time", "plain text"},
      {"\xFF\xFE{\0"s, "UTF-16"},
      {"{\0\"\0"s, "UTF-16"},
      {"\x1F\x8B\x08", "gzip"},
      {"PAR1", "Parquet"},
  };
  for (const auto& [contents, expected] : cases) {
    EXPECT_THAT(error(contents), testing::AllOf(HasSubstr(file_.string()), HasSubstr(expected)));
  }
}

}  // namespace
}  // namespace rondo
