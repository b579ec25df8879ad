#include "rondo/models/text/tokenizer.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <random>

#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/tests/support/paths.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<std::int32_t>;
using Ranges = std::vector<ByteRange>;

#define EXPECT_MENTIONS(message, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, message)

fs::path fixture(const char* folder) { return test::fixtures_dir() / folder / "tokenizer.json"; }
Tokenizer qwen() { return Tokenizer::load(fixture("models/qwen3_yarn")); }

/// The Qwen fixture after a JSON merge patch.
Tokenizer patched(const std::string& patch, const std::string& config = "{}") {
  Json json = read_json_object(fixture("models/qwen3_yarn"));
  json.merge_patch(parse_json(patch, "patch"));
  const test::TempDir folder;
  write_file(folder / "tokenizer.json", json.dump());
  write_file(folder / "tokenizer_config.json", config);
  return Tokenizer::load(folder / "tokenizer.json");
}

/// A patch that puts `step` before a plain ByteLevel.
std::string splitting_by(const std::string& step) {
  return R"({"pre_tokenizer": {"pretokenizers": [)" + step +
         R"(, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})";
}

std::string repeat(std::string_view text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

void check_cases(const Tokenizer& tokenizer, const Json& cases) {
  ASSERT_FALSE(cases.empty());
  for (const Json& expected : cases) {
    const auto text = expected.at("text").get<std::string>();
    SCOPED_TRACE(text);
    const Ids ids = tokenizer.encode(text);
    EXPECT_EQ(ids, expected.at("ids").get<Ids>());
    EXPECT_EQ(tokenizer.encode_with_offsets(text).ids, ids);
    EXPECT_EQ(tokenizer.add_special_tokens(ids), expected.at("ids_with_special_tokens").get<Ids>());
    EXPECT_EQ(tokenizer.decode(ids), expected.at("decoded").get<std::string>());
  }
}

void check_folders(const fs::path& root, const fs::path& cases_file) {
  const Json cases = read_json_object(cases_file);
  ASSERT_FALSE(cases.empty());
  for (const auto& entry : cases.items()) {
    SCOPED_TRACE(entry.key());
    check_cases(Tokenizer::load(root / entry.key() / "tokenizer.json"), entry.value());
  }
}

TEST(Tokenizer, MatchesTheFixtures) {
  check_folders(test::fixtures_dir(), test::fixtures_dir() / "tokenizer_cases.json");
}

TEST(Tokenizer, MatchesTransformersOnSentencePiecesKinds) {
  check_folders(test::fixtures_dir(), test::fixtures_dir() / "sentencepiece_cases.json");
}

TEST(Tokenizer, MatchesTheReference) {
  const fs::path root = test::shared_dir() / "reference";
  SKIP_WITHOUT(root);
  check_folders(root, root / "text/tokenizer_cases.json");
}

TEST(Tokenizer, MatchesTheFullSizeReference) {
  const fs::path root = test::shared_dir() / "reference/text/full";
  SKIP_WITHOUT(root);
  const Json cases = read_json_object(root / "tokenizer_cases.json");
  for (const std::string name : {"qwen3", "llama3"}) {
    SCOPED_TRACE(name);
    const test::TempDir folder;
    fs::copy_file(root / (name + ".tokenizer.json.xz"), folder / "tokenizer.json.xz");
    // The path travels in the environment, where the shell leaves it as text.
    setenv("RONDO_TEST_ARCHIVE", (folder / "tokenizer.json.xz").c_str(), 1);
    ASSERT_EQ(std::system(R"(xz --decompress -- "$RONDO_TEST_ARCHIVE")"), 0);
    check_cases(Tokenizer::load(folder / "tokenizer.json"), cases.at(name));
  }
}

// Quadratic work in any stage would make this take minutes.
TEST(Tokenizer, TakesLongRunsOfOneCharacter) {
  const Tokenizer tokenizer = qwen();
  const Json cases = read_json_object(test::fixtures_dir() / "long_runs.json");
  ASSERT_FALSE(cases.empty());
  for (const auto& entry : cases.items()) {
    Ids expected;
    for (const Json& run : entry.value().at("id_runs")) {
      expected.insert(expected.end(), run[1].get<std::size_t>(), run[0].get<std::int32_t>());
    }
    const std::string text = repeat(entry.key(), entry.value().at("times").get<int>());
    EXPECT_TRUE(tokenizer.encode_with_offsets(text).ids == expected) << entry.key();
  }
  // Marks of two classes, in the worst order for sorting.
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(repeat("\u0301\u0323", 100000))) ==
              repeat("\u0323", 100000) + repeat("\u0301", 100000));
}

TEST(Tokenizer, OffsetsPointIntoTheOriginalText) {
  // NFC shrinks the first cluster to two bytes, and the Kelvin sign to one.
  EXPECT_EQ(qwen().encode_with_offsets("xo\u0308\u212Az<think>\u00F1").offsets,
            (Ranges{{0, 1}, {1, 4}, {1, 4}, {4, 7}, {7, 8}, {8, 15}, {15, 17}, {15, 17}}));
  // An added space belongs to the character after it; stripped ones belong to their token.
  const Tokenizer added = Tokenizer::load(fixture("tokenizers/added_tokens"));
  EXPECT_EQ(added.encode_with_offsets("XY  <both> Z").offsets,
            (Ranges{{0, 1}, {0, 1}, {1, 2}, {2, 11}, {11, 12}, {11, 12}}));
}

TEST(Tokenizer, RandomTextIsCoveredAndSurvivesARoundTrip) {
  const std::vector<std::string> parts = {"the",        " ",          "\n", "e",      "\u0301",
                                          "\u0323",     "'s",         "7",  "\u1112", "\u1161",
                                          "\U0001F600", "<|im_end|>", "<|"};
  const Tokenizer composing = qwen();
  const Tokenizer plain = Tokenizer::load(fixture("models/llama_bias"));
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string text;
    for (int i = 0; i < trial % 20; ++i) text += parts[random() % parts.size()];
    ASSERT_EQ(plain.decode(plain.encode(text)), text);

    const Encoding encoding = composing.encode_with_offsets(text);
    ASSERT_EQ(encoding.offsets.size(), encoding.ids.size());
    ByteRange last;
    for (const ByteRange& range : encoding.offsets) {
      ASSERT_TRUE(range == last || (range.begin >= last.begin && range.begin <= last.end &&
                                    range.end >= last.end && range.end > range.begin))
          << text;
      last = range;
    }
    ASSERT_EQ(last.end, text.size());
  }
}

TEST(Tokenizer, AccentsAreEqualOnlyUnderNfc) {
  EXPECT_EQ(qwen().encode("cafe\u0301"), qwen().encode("caf\u00E9"));
  const Tokenizer plain = patched(R"({"normalizer": null})");
  EXPECT_NE(plain.encode("cafe\u0301"), plain.encode("caf\u00E9"));
}

TEST(Tokenizer, IgnoreMergesTakesAWholeWord) {
  const std::string model = R"({"model": {"vocab": {"xyz": 293}, "ignore_merges": )";
  EXPECT_EQ(patched(model + "true}}").encode("xyz"), Ids{293});
  EXPECT_EQ(patched(model + "false}}").encode("xyz").size(), 3U);
}

TEST(Tokenizer, ReadsBothSpellingsOfMerges) {
  for (const std::string merges : {R"(["#version: 0.2", "x y"])", R"([["x", "y"]])"}) {
    const Tokenizer tokenizer =
        patched(R"({"model": {"vocab": {"xy": 293}, "merges": )" + merges + "}}");
    EXPECT_EQ(tokenizer.encode("xyxy"), (Ids{293, 293}));
  }
}

TEST(Tokenizer, SplitRemovesMatchesOrTheRest) {
  const std::string split = R"({"type": "Split", "behavior": "Removed", )";
  const Tokenizer dots = patched(splitting_by(split + R"("pattern": {"String": "."}})"));
  EXPECT_EQ(dots.decode(dots.encode("a.b..c")), "abc");
  const Tokenizer digits =
      patched(splitting_by(split + R"("invert": true, "pattern": {"Regex": "\\d*"}})"));
  EXPECT_EQ(digits.decode(digits.encode("a12\u00E93")), "123");
}

TEST(Tokenizer, FollowsTokenizerConfigLikeTransformers) {
  const Tokenizer more = patched("{}", R"({"added_tokens_decoder": {
      "299": {"content": "<b>", "special": true}, "298": {"content": "<a>"},
      "296": {"content": "<think>", "rstrip": true}}})");
  EXPECT_EQ(more.encode("<a><b><think> "), (Ids{298, 299, 296}));

  // Digits ends the piece before "1", so both spaces are in one word. GPT-2 parts them.
  const std::string digits = splitting_by(R"({"type": "Digits"})");
  EXPECT_EQ(patched(digits).encode("  1").size(), 2U);
  EXPECT_EQ(patched(digits, R"({"tokenizer_class": "GPT2Tokenizer"})").encode("  1").size(), 3U);
}

TEST(Tokenizer, LooksUpTokens) {
  const Tokenizer tokenizer = qwen();
  EXPECT_EQ(tokenizer.size(), 298);
  EXPECT_EQ(tokenizer.token_id("<|im_end|>"), 295);
  EXPECT_EQ(tokenizer.token_id(" "), tokenizer.encode(" ").at(0));
  EXPECT_EQ(tokenizer.token_id("no such token"), std::nullopt);
  EXPECT_TRUE(tokenizer.is_special(295));
  for (const std::int32_t id : {-1, 0, 296, 298}) EXPECT_FALSE(tokenizer.is_special(id)) << id;
  EXPECT_EQ(tokenizer.decode(Ids{-1, 296, 300}), "<think>");
  Ids cut = tokenizer.encode("\U0001F600x");
  cut.erase(cut.end() - 2);
  EXPECT_EQ(tokenizer.decode(cut), "\uFFFDx");
}

TEST(Tokenizer, ThreadsShareOne) {
  const Tokenizer tokenizer = qwen();
  const std::string text = repeat("the theme returns, cafe\u0301 <think>", 500);
  const auto encode = [&] { return tokenizer.encode(text); };
  auto first = std::async(std::launch::async, encode);
  auto second = std::async(std::launch::async, encode);
  const Ids expected = encode();
  EXPECT_EQ(first.get(), expected);
  EXPECT_EQ(second.get(), expected);
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  const Tokenizer tokenizer = qwen();
  for (const char* bad : {"\x80", "\xC0\xAF", "\xE2\x82", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    const std::string text = std::string("ab") + bad;
    EXPECT_MENTIONS(test::error_of([&] { tokenizer.encode(text); }), "not UTF-8 at byte 2");
  }
}

TEST(Tokenizer, RefusesWhatItDoesNotKnowByName) {
  const auto regex = [](const std::string& source) {
    return splitting_by(R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" +
                        source + "\"}}");
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"normalizer": {"type": "NFKC"}})", "normalizer: the type 'NFKC'"},
      {R"({"normalizer": {"type": 3}})", "normalizer: type must be string"},
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "Unigram"},
      {R"({"model": null})", "model: expected an object"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"unk_token": "?", "vocab": {"~": null}}})", "unk_token"},
      {R"({"model": {"vocab": {"xy": 4000000000}}})", "the id of 'xy'"},
      {R"({"model": {"vocab": {"xy": 0}}})", "both have the id 0"},
      {R"({"model": {"merges": ["x y"]}})", "'xy', which is not in the vocabulary"},
      {R"({"model": {"merges": [["x"]]}})", "merges[0]"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": null})", "no ByteLevel"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {splitting_by(R"({"type": "Split", "behavior": "Contiguous", "pattern": {"String": "a"}})"),
       "Contiguous"},
      {regex("(a"), "'(a' is not valid"},
      {regex(R"(\\h+)"), R"('\h')"},
      {regex("[a-z&&b]"), "'&&'"},
      {regex("a{1,3}+"), "'}+'"},
  };
  for (const auto& entry : cases) {
    const std::string message = test::error_of([&] { patched(entry.first); });
    EXPECT_MENTIONS(message, "tokenizer.json: ");
    EXPECT_MENTIONS(message, entry.second);
  }

  const test::TempDir folder;
  for (const std::string& text : {std::string(), std::string("{\"model\": {"), repeat("[", 9999)}) {
    write_file(folder / "tokenizer.json", text);
    EXPECT_MENTIONS(test::error_of([&] { Tokenizer::load(folder / "tokenizer.json"); }), "JSON");
  }
}

}  // namespace
}  // namespace rondo
