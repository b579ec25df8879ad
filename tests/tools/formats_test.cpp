// Files as people save them: formats, encodings, folders and the cache of their tokens.

#include <fmt/format.h>
#include <zlib.h>

#include <cstdlib>
#include <random>

#include "rondo/core/safetensors.h"
#include "rondo/core/system.h"
#include "rondo/models/text/jinja/strings.h"
#include "rondo/tests/tools/reading.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

#define SKIP_WITHOUT_ARROW() \
  if (!RONDO_ARROW) GTEST_SKIP() << "this build has no Arrow"

std::string replaced(const std::string& text, std::string_view from, std::string_view to) {
  return jinja::replace_text(text, from, to, -1);
}

// Of text whose only characters beyond ASCII are these two.
std::string utf16(const std::string& text, bool is_big_endian) {
  std::string bytes;
  for (const char letter : replaced(replaced(text, "é", "\xE9"), "😀", "\1\2")) {
    const int unit = letter == 1   ? 0xD83D
                     : letter == 2 ? 0xDE00
                                   : static_cast<unsigned char>(letter);
    bytes += static_cast<char>(is_big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(is_big_endian ? unit : unit >> 8);
  }
  return bytes;
}

std::string gzipped(const std::string& text) {
  const TempDir scratch;
  gzFile file = gzopen((scratch / "packed").c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return read_file(scratch / "packed");
}

class Formats : public Reading {
 protected:
  void expect_in_any_encoding(const std::string& name, const std::string& text, const Texts& rows) {
    const std::string crlf = replaced(text, "\n", "\r\n");
    const std::size_t half = text.size() / 2;
    const std::string variants[] = {text,
                                    crlf,
                                    replaced(text, "\n", "\r"),
                                    "\xEF\xBB\xBF" + crlf,
                                    "\n\n" + text + "\n \n\n",
                                    text.substr(0, text.size() - 1),
                                    "\xFF\xFE" + utf16(crlf, false),
                                    "\xFE\xFF" + utf16(text, true),
                                    utf16(text, false),
                                    utf16(text, true),
                                    gzipped("\xFF\xFE" + utf16(crlf, false)),
                                    gzipped(text.substr(0, half)) + gzipped(text.substr(half))};
    for (const std::string& variant : variants)
      EXPECT_EQ(shown(read_path(put(name, variant))), rows)
          << name << ' ' << &variant - variants << '\n'
          << text;
  }

  Texts rows_of(const std::string& name, const std::string& text) {
    return shown(read_path(put(name, text)));
  }
  std::string refusal(const std::string& name, const std::string& text) {
    return error_of([&] { rows_of(name, text); });
  }

  const Texts two_ = {exchange("a, \"b\"; é", "one\n\ntwo 😀"), exchange("c", "4")};
};

TEST_F(Formats, JsonInAnyLayoutGivesTheSameRows) {
  const std::string first = R"({"question": "a, \"b\"; é", "answer": "one\n\ntwo 😀"})";
  const std::string second = R"({"Question ": "c", "ANSWER": 4})";
  const std::string spread = "{\n  \"question\": \"c\",\n  \"answer\": \"4\"\n}";
  for (const char* layout :
       {"{0}\n{1}\n", "{0}\n\n  {1} \n", "[{0}, {1}]\n", "[\n  {0},\n  {2}\n]\n", "[{0}]\n[{1}]\n",
        "{0}{1}\n", "{0},\n{1},\n"}) {
    expect_in_any_encoding("rows.json", fmt::format(fmt::runtime(layout), first, second, spread),
                           two_);
  }
  expect_in_any_encoding("rows.jsonl", spread + '\n' + first + '\n', {two_[1], two_[0]});
  const std::string lines = first + '\n' + second;
  for (const char* misnamed : {"rows", "rows.txt", "rows.csv"})
    EXPECT_EQ(rows_of(misnamed, lines), two_);
}

TEST_F(Formats, TablesWithAnySeparatorAndHeaderGiveTheSameRows) {
  const std::string rows = "\"a, \"\"b\"\"; é\"~\"one\n\ntwo 😀\"\nc~4\n";
  const std::string tables[] = {
      "question~answer\n" + rows,
      " Question ~\"ANSWER\"\n" + rows,
      "Export, of March~~\n~~\n\nquestion~answer~\n" + rows + "~~\n",
      "sep=~\nquestion~answer\n" + replaced(rows, "\nc~4", "~\nc~4~~"),
      "question~answer~note\n" + rows,
      "~question~answer\n0~" + replaced(rows, "\nc", "\n1~c"),
      "question~ answer\n" + replaced(rows, "~", "~ "),
      "question~ answer\n" + replaced(rows, "~4", "~ 4"),
      "question~answer\n" + replaced(rows, "\nc", "\nquestion~answer\nc")};
  for (const std::string& table : tables) {
    for (const char* separator : {",", ";", "\t", "|"})
      expect_in_any_encoding("rows.csv", replaced(table, "~", separator), two_);
  }
  for (const char* name : {"rows.TSV", "rows.txt", "rows"})
    EXPECT_EQ(rows_of(name, replaced(tables[0], "~", "\t")), two_);
  rows_of("rows.csv", replaced(tables[2], "~", ","));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("the header is on line 4")));
}

TEST_F(Formats, CellsKeepWhatIsTheirs) {
  EXPECT_THAT(rows_of("a.csv", "prompt,completion\nsay, it \n"), ElementsAre("say[ it >]"));
  EXPECT_THAT(rows_of("a.csv", "text\none, two\n\"3\n4\"\n5\" nail\n"),
              ElementsAre("[one, two>]", "[3\n4>]", "[5\" nail>]"));
  EXPECT_THAT(rows_of("a.tsv", "question\tanswer\n\"Hi\" I said\t\"so\nb\tc\n"),
              ElementsAre(exchange("\"Hi\" I said", "\"so"), exchange("b", "c")));
  EXPECT_THAT(rows_of("a.csv", "instruction,input,output\na,,b\nc,d,\ne,f,007\n"),
              ElementsAre(exchange("a", "b"), exchange("e\n\nf", "007")));
  EXPECT_THAT(
      warnings_,
      ElementsAre(HasSubstr("1 of 3 rows passed over, as `output` is empty (first at line 3)")));
  EXPECT_EQ(to_vector(read_path(put("a.csv", "input_ids\n\"[1, 2]\"\n"))[0].input_ids),
            (Ids{1, 2}));
}

TEST_F(Formats, PlainTextEndsADocumentWhereAsked) {
  const std::string text = "Some text, text, é\n  b\n \n\n[c] 😀\n";
  expect_in_any_encoding("a.txt", text, {"[Some text, text, é\n  b>]", "[[c] 😀>]"});
  options_.read.document = Document::line;
  EXPECT_THAT(rows_of("a.txt", text), ElementsAre("[Some text, text, é>]", "[  b>]", "[[c] 😀>]"));
  options_.read.document = Document::file;
  options_.read.data_format = DataFormat::text;
  EXPECT_THAT(rows_of("a.csv", text), ElementsAre("[Some text, text, é\n  b\n \n\n[c] 😀>]"));
}

TEST_F(Formats, CharactersAndLineEndsMaySpanTheReadersPieces) {
  std::string text;
  for (int row = 0; row < 60'000; ++row) text += "😀\r\n\r\n";
  for (const char* shift : {"", "\n", "\n\n", "\n\n\n", "\n\n\n\n", "\n\n\n\n\n"}) {
    const Dataset data = read_path(put("a.txt", "\xFF\xFE" + utf16(shift + text, false)));
    ASSERT_EQ(data.size(), 60'000);
    EXPECT_EQ(data.summary().tokens, data.size() * std::ssize(data[0].input_ids));
  }
}

TEST_F(Formats, AnotherEncodingIsNeverGuessed) {
  const std::string table = "text\nfine\ncaf\xE9 \x80\n";
  EXPECT_THAT(refusal("a.csv", table), AllOf(HasSubstr("a.csv, line 3"), HasSubstr("--encoding")));
  options_.read.encoding = "windows-1252";
  EXPECT_THAT(rows_of("a.csv", table), ElementsAre("[fine>]", "[café €>]"));
  options_.read.encoding = "none";
  EXPECT_THAT(refusal("a.csv", table), HasSubstr("--encoding is 'none'"));
}

TEST_F(Formats, WhatIsAmbiguousOrBrokenIsNamed) {
  const std::string packed = gzipped(R"({"text": "a"})");
  const std::tuple<const char*, std::string, const char*> cases[] = {
      {"a.jsonl", "", "the file is empty"},
      {"a.json", "[ ]", "the file is empty"},
      {"a.csv", "text\n", "only a header"},
      {"a.json", "[{\"text\": \"a\"},\n", "cut short"},
      {"a.json", "[{\"text\": \"a\"},\n{\"text\": \"b", "line 2: not valid JSON"},
      {"a.json", R"({"data": [{"text": "a"}]})", "the row has `data`"},
      {"a.json", "```json\n[]\n```", "a Markdown fence or a comment"},
      {"a.csv", "frage,antwort\na,b\n", "'frage,antwort'. Expected"},
      {"a.csv", "id,kind\n1,text\n2,image\n", "found no header"},
      {"a.csv", "text,text\na,b\n", "two columns are named `text`"},
      {"a.csv", "question,answer\na,b, and c\n", "line 2: the row has 3 cells"},
      {"a.csv", "question,answer\na,b\nand c\n", "line 3: the row has 1 cell"},
      {"a.csv", "question,answer\n\"a\nb\",c\nd,\"e\n", "line 4: cell 2 opens a quote"},
      {"a.tsv", "question\tanswer\na\t\"b\nc\td\"\n", "each look like a whole row"},
      {"a.csv", "messages\n\"[{'role': 'user'}]\"\n", "Python's notation"},
      {"a", "Once upon a time", "--data-format"},
      {"a.txt", "\x89PNG\r\n\x1A\n\0\0"s, "binary"},
      {"a.txt", "\xFF\xFEq\0\n\0\0\xD8q\0"s, "line 2: the text is not valid UTF-16LE"},
      {"a.csv", "PK\x03\x04", "spreadsheet"},
      {"a.jsonl", "\x28\xB5\x2F\xFD", "zstd -dc"},
      {"a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {"a.gz", packed.substr(0, packed.size() - 3), "cut short"},
      {"a.gz", packed.substr(0, packed.size() - 8) + "12345678", "damaged"},
      {"a.jsonl", "{\"text\": \"" + std::string(65 << 20, 'a'), "over the limit of 64"},
      {"a.jsonl", "{\"text\": " + std::string(100'000, '['), "nested over 256"},
  };
  for (const auto& [name, text, cause] : cases)
    EXPECT_THAT(refusal(name, text), AllOf(HasSubstr((folder_ / name).string()), HasSubstr(cause)));
}

TEST_F(Formats, BadRowsAreSkippedOnlyWhenAsked) {
  const std::string rows =
      "{\"text\": \"lost\n{\"text\": \"a\"}\n{\"text\": []}\n{\"text\": \"b\"}\n";
  EXPECT_THAT(error(rows),
              AllOf(HasSubstr("line 1: not valid JSON"), HasSubstr("--skip-bad-rows")));
  options_.read.skip_bad_rows = true;
  EXPECT_THAT(shown(read(rows)), ElementsAre("[a>]", "[b>]"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("line 1: "), HasSubstr("line 3: `text`"),
                                     HasSubstr("2 of 4 rows skipped")));
  EXPECT_THAT(rows_of("a.csv", "id,text\n1,\"a\n2,b\n3,c,d\n"), ElementsAre("[b>]"));
  EXPECT_THAT(error("{}\n"), HasSubstr("no row can be used"));
  options_.read.chat_template = put("broken.jinja", "{% if %}");
  EXPECT_THAT(error("{\"text\": \"a\"}\n{\"question\": \"a\", \"answer\": \"b\"}"),
              HasSubstr("broken.jinja"));
}

TEST_F(Formats, FoldersAndGlobsAreReadInOrderAndByTheirSplits) {
  put("set/b/train-2.jsonl.gz", gzipped(R"({"text": "two"})"));
  put("set/a.txt", "one");
  put("set/test-1.csv", "text\ntested");
  for (const char* other : {"README.md", ".git/x.json", "dataset_info.json", "plot.png"})
    put(fs::path("set") / other, "not data");
  EXPECT_THAT(shown(read_path(folder_ / "set")), ElementsAre("[one>]", "[two>]"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("plot.png"), HasSubstr("named as another split")));
  EXPECT_THAT(shown(read_source({.file = folder_ / "set", .split = WantedSplit::validation})),
              ElementsAre("[tested>]"));
  EXPECT_THAT(shown(read_path(folder_ / "set/*.{txt,csv}")), ElementsAre("[one>]", "[tested>]"));
  EXPECT_THAT(error_of([&] { read_path(folder_ / "*.tsv"); }), HasSubstr("none matches"));
  put("set/b/train-3.jsonl", "{\"text\": \"a\"}\n{}");
  EXPECT_THAT(error_of([&] { read_path(folder_ / "set"); }), HasSubstr("train-3.jsonl, line 2: "));
}

TEST_F(Formats, ASplitIsToldByTheLastNameThatHasOne) {
  for (const char* name :
       {"ptb.test.txt", "chat-test-00000-of-00002.txt", "train_data/test.txt", "test/part-1.txt"})
    put(fs::path("set") / name, "tested");
  put("set/test/ptb.train.txt.gz", gzipped("trained"));
  EXPECT_THAT(shown(read_path(folder_ / "set")), ElementsAre("[trained>]"));
  EXPECT_EQ(read_source({.file = folder_ / "set", .split = WantedSplit::test}).size(), 4);
}

TEST_F(Formats, NumbersAreTrainedOnAsTheyAreWritten) {
  EXPECT_THAT(
      shown(read(R"({"question": 1.50, "answer": 15511210043330985984000000, "weight": 1.0})")),
      ElementsAre(exchange("1.50", "15511210043330985984000000")));
}

TEST_F(Formats, ARowThatAStrayCommaMayHaveShiftedIsNamed) {
  read_path(put("a.csv", "instruction,output,input\nq,a,\nSay hi, politely,Hello,\n"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("a.csv, line 3: the row has more cells")));
  read_path(put("a.csv", "instruction,output\nq,a,\nr,b,\n"));
  EXPECT_THAT(warnings_, ElementsAre());
}

TEST_F(Formats, ParquetAndArrowGiveTheRowsOfTheirJson) {
  SKIP_WITHOUT_ARROW();
  const fs::path tables = fixtures_dir() / "tables";
  options_.read.chat_template = put("calls.jinja",
                                    "{% for m in messages %}<|im_start|>{{ m.content }}{{ "
                                    "m.get('tool_calls') | tojson }}<|im_end|>{% endfor %}");
  const Texts chats = shown(read_path(tables / "chats.jsonl"));
  EXPECT_THAT(chats[1], HasSubstr(R"({"a": 1, "b": 2.0, "exact": true})"));
  for (const char* name : {"chats.parquet", "chats_stream.arrow", "chats_file.arrow"}) {
    EXPECT_EQ(shown(read_path(tables / name)), chats) << name;
    EXPECT_THAT(warnings_, ElementsAre(HasSubstr("`image`, which is not used (first at row 1)")));
  }
  EXPECT_EQ(read_path(tables / "ids.parquet").checksum(),
            read_path(tables / "ids.jsonl").checksum());
  options_.read.chat_template.clear();
  EXPECT_THAT(shown(read_path(tables / "numbers.parquet")),
              ElementsAre(exchange("b", "4"), exchange("a", "6")));

  const std::string whole = read_file(tables / "chats.parquet");
  EXPECT_THAT(refusal("a.parquet", whole.substr(0, whole.size() - 1)), HasSubstr("cut short"));
  EXPECT_THAT(refusal("a.parquet", replaced(whole, "assistant", "assistanT")),
              HasSubstr("damaged"));
  EXPECT_THAT(refusal("a.gz", gzipped(whole)), HasSubstr("Parquet"));
}

TEST_F(Formats, TheSharedSamplesAgreeAcrossFormats) {
  const fs::path samples = shared_dir() / "data";
  SKIP_WITHOUT(samples);
  const auto tokens = [&](const char* name) { return read_path(samples / name).checksum(); };
  EXPECT_EQ(tokens("text.txt"), tokens("text.jsonl"));
  EXPECT_EQ(tokens("alpaca.csv"), tokens("alpaca.json"));
  SKIP_WITHOUT_ARROW();
  EXPECT_EQ(tokens("alpaca.parquet"), tokens("alpaca.json"));
}

class Cache : public Formats {
 protected:
  Cache() { options_.read = {.data_cache = folder_ / "cache"}; }

  bool hits(const std::string& contents) {
    rows_ = shown(read(contents));
    return !infos_.empty();
  }

  Texts rows_;
};

TEST_F(Cache, ServesOnlyTheSameDataReadInTheSameWay) {
  const std::string row = R"({"question": "a", "answer": "b", "id": 1})";
  EXPECT_FALSE(hits(row));
  EXPECT_TRUE(hits(row));
  EXPECT_THAT(rows_, ElementsAre(exchange("a", "b")));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("`id`")));
  EXPECT_EQ(read(row).end_of_turn_id(), 299);

  const auto time = fs::last_write_time(file_);
  fs::last_write_time(put(file_, replaced(row, "\"b\"", "\"c\"")), time);
  EXPECT_THAT(shown(read_path(file_)), ElementsAre(exchange("a", "c")));

  const fs::path copy = folder_ / "model";
  fs::copy(options_.model_dir, copy);
  const std::string dated =
      "{{ strftime_now('%d') }}{% for m in messages %}{{ m.content }}{% endfor %}";
  const std::function<void()> changes[] = {
      [&] { options_.max_length = 500; },
      [&] { options_.train_on = TrainOn::all; },
      [&] { options_.read.template_args["x"] = "1"; },
      [&] { options_.read.columns["context"] = "id"; },
      [&] { options_.model_dir = put(copy / "chat_template.jinja", dated).parent_path(); },
      [&] { options_.read.template_time = 200'000; },
      [&] { options_.read.chat_template = put("own.jinja", dated + '!'); },
      [&] { put("own.jinja", dated + '?'); }};
  for (const auto& change : changes) {
    change();
    EXPECT_FALSE(hits(row)) << &change - changes;
    EXPECT_TRUE(hits(row)) << &change - changes;
  }
  options_.read.template_time = 200'001;  // the same day
  EXPECT_TRUE(hits(row));
}

TEST_F(Cache, IsRebuiltIfDamagedAndDoneWithoutIfUnwritable) {
  const std::string row = R"({"text": "a"})";
  hits(row);
  const fs::path entry = fs::directory_iterator(folder_ / "cache")->path();
  const std::string whole = read_file(entry);
  for (std::size_t at = 0; at < whole.size(); at += 3) {
    std::string damaged = whole;
    damaged[at] ^= 4;
    put(entry, at % 2 == 0 ? damaged : whole.substr(0, at));
    EXPECT_FALSE(hits(row)) << at;
    EXPECT_THAT(rows_, ElementsAre("[a>]"));
  }
  const fs::path old = put("cache/" + std::string(32, 'a') + ".tokens", "");
  const fs::path mine = put("cache/mine.tokens", "");
  for (const fs::path& file : {old, mine, entry})
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::days(31));
  EXPECT_TRUE(hits(row));
  EXPECT_FALSE(fs::exists(old));
  EXPECT_TRUE(fs::exists(mine));

  options_.read.data_cache = file_ / "below a file";
  EXPECT_FALSE(hits(row));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("not cached")));
}

TEST_F(Cache, KeepsManyTokensOutOfMemory) {
  constexpr std::int64_t kRows = 200'000;
  const std::size_t before = resident_bytes();
  std::shared_ptr<const TokenStore> store;
  {
    TokenWriter writer(folder_ / "cache");
    for (std::int32_t row = 0; row < kRows; ++row) {
      const Ids ids(257, row);  // 196 MiB in all
      writer.add({ids, ids});
    }
    store = writer.finish({}, {});
  }
  EXPECT_TRUE(fs::is_empty(folder_ / "cache"));
  for (std::int64_t i = 0; i < kRows; ++i) {
    const std::int64_t row = i * 7919 % kRows;  // shuffled rows are far apart
    ASSERT_EQ((*store)[row].labels.back(), row);
    if (i % 1000 != 999) continue;
    ASSERT_LT(resident_bytes(), before + (100 << 20));
  }
  EXPECT_EQ(store->bytes_in_memory(), 0);
}

// Whatever a file holds, reading it gives rows or an InputError. RONDO_FUZZ_ROUNDS asks for more.
class Fuzz : public Formats {
 protected:
  void fuzz(const Texts& seeds, const std::function<void(const std::string&)>& action) {
    const char* asked = std::getenv("RONDO_FUZZ_ROUNDS");
    int accepted = 0;
    const int rounds = asked != nullptr ? std::stoi(asked) : 300;
    for (int round = 0; round < rounds; ++round) {
      const std::string text = mutated(seeds);
      try {
        action(text);
        ++accepted;
      } catch (const InputError&) {
        continue;
      } catch (const std::exception& error) {
        FAIL() << error.what() << " in round " << round << ":\n" << text;
      }
    }
    EXPECT_GT(accepted, 0);
    EXPECT_LT(accepted, rounds);
  }

 private:
  std::size_t below(std::size_t count) { return random_() % count; }

  std::string mutated(const Texts& seeds) {
    static const Texts kPieces = {"\"",
                                  "\n",
                                  "\r",
                                  "\t",
                                  ",",
                                  " ",
                                  "{",
                                  "}",
                                  "[",
                                  "]",
                                  "{}",
                                  "[]",
                                  "\\",
                                  "null",
                                  "true",
                                  "0",
                                  "-1",
                                  "1e999",
                                  "9223372036854775807",
                                  "\xFF",
                                  "\0"s,
                                  "é",
                                  "\"\"",
                                  "(",
                                  ")",
                                  "|",
                                  "%",
                                  ":"};
    std::string text = seeds[below(seeds.size())];
    for (std::size_t changes = 1 + below(3); changes > 0; --changes) {
      const std::string& other = seeds[below(seeds.size())];
      std::size_t at = below(text.size() + 1);
      std::size_t length = below(2) * below(8);
      // A whole string gives way, so that the rest still parses.
      if (const std::size_t open = text.find(": \"", at); open != text.npos && below(2) == 0) {
        at = open + 2;
        length = text.find('"', at + 1) + 1 - at;
      }
      text.replace(at, length,
                   below(3) == 0 ? other.substr(below(other.size()), below(30))
                                 : kPieces[below(kPieces.size())]);
    }
    return text;
  }

  std::mt19937 random_{0};
};

TEST_F(Fuzz, Rows) {
  options_.max_length = 40;
  fuzz(
      {R"([{"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": "{\"name\": \"f\"}"}], "system": "s", "tools": [{"name": "f"}]}])",
       R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b", "weight": 1, "function_call": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}], "chat_template_kwargs": {"a": "b"}})",
       R"({"instruction": "a", "input": "", "output": "b", "history": [["c", "d"]]}
          {"text": "a", "weight": "1"})",
       R"({"prompt": [{"role": "user", "content": "a"}], "completion": "b", "system": "c"})",
       R"({"input_ids": [1, 2], "labels": "[1, 2]", "attention_mask": "[0, 1]", "loss_mask": [1, 1]})",
       "Title\nid, question, answer\n1, \"a \"\"b\"\"\nc\", d\n",
       "prompt\tcompletion\n\"a\" b\tc\n", "\xFF\xFE" + utf16("text\r\n😀\r\n", false),
       gzipped("text\na\n")},
      [&](const std::string& text) {
        options_.read.split_turns = text.size() % 2 == 0;
        read_path(put(text.size() % 5 == 0 ? "rows.txt" : "rows.csv", text));
      });
}

TEST_F(Fuzz, Templates) {
  const std::string loop =
      "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ ~ }}<|im_end|>{% endfor %}";
  fuzz({replaced(loop, "~", "m.content.split('x')[-1] | trim") + "{{ tools | tojson(indent=2) }}",
        "{% macro f(a, b=2) %}{{ a * b }}{% endmacro %}" +
            replaced(loop, "~", "f(m['content'][::-1][::-1], 1)"),
        "{% set n = namespace(i=3) %}{% for i in range(1, 9, 2) if i is odd %}{% set n.i = n.i ** "
        "2 // i % 7 %}{% endfor %}" +
            replaced(loop, "~", "'%s %5d' % (m.content, loop.index0)"),
        replaced(loop, "~",
                 "[m] | map(attribute='content') | join(',') | indent(2) | replace('a', 'a', 1)") +
            "{{ strftime_now('%d %b') }}{{ {'a': 1.5} | dictsort }}{{ '{} {}'.format(1, 2) }}"},
       [&](const std::string& text) {
         options_.read.chat_template = put("own.jinja", text);
         read(R"({"question": "a", "answer": "b"})");
       });
}

TEST_F(Fuzz, Tokenizers) {
  fuzz({read_file(options_.model_dir / "tokenizer.json"),
        read_file(fixtures_dir() / "families/prepend/tokenizer.json"),
        read_file(fixtures_dir() / "families/metaspace_split/tokenizer.json")},
       [&](const std::string& text) {
         const Tokenizer tokenizer = Tokenizer::load(put("tokenizer.json", text));
         tokenizer.decode(tokenizer.add_special_tokens(tokenizer.encode("The é 12 end<|im_end|>")));
       });
}

TEST_F(Fuzz, Safetensors) {
  fuzz(
      {R"({"a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]}, "b": {"dtype": "BF16", "shape": [], "data_offsets": [8, 10]}, "__metadata__": {"format": "pt"}})"},
      [&](const std::string& header) {
        std::string size(8, '\0');
        size[0] = static_cast<char>(header.size());
        const auto reader =
            SafetensorsReader::open_file(put("a.safetensors", size + header + "0123456789"));
        for (const StoredTensor& tensor : reader.tensors()) reader.read(tensor);
      });
}

}  // namespace
}  // namespace rondo::test
