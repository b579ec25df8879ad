#include "rondo/models/text/chat_template.h"

#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/tests/support/paths.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using Texts = std::vector<std::string>;

constexpr const char* kTwoTurns = R"([
    {"role": "user", "content": "Q1"}, {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"}])";

/// A template, with the tokenizer of a model folder.
class Chat {
 public:
  explicit Chat(const std::string& source,
                const fs::path& model = test::fixtures_dir() / "models/qwen3_yarn")
      : tokenizer_(Tokenizer::load(model / "tokenizer.json")),
        config_(TokenizerConfig::load(model)) {
    config_.chat_templates["default"] = {source, "chat.jinja"};
  }

  EncodedChat encode(const Json& messages, const Json& tools = {}, bool answers = true) const {
    const ChatOptions options{.with_tools = !tools.is_null(), .find_answers = answers};
    return ChatTemplate(config_, tokenizer_, options).encode(Conversation::parse(messages, tools));
  }

  std::string text(const Json& messages, const Json& tools = {}) const {
    return tokenizer_.decode(encode(messages, tools).ids);
  }

  Texts answers(const Json& messages, const Json& tools = {}) const {
    const EncodedChat chat = encode(messages, tools);
    Texts texts;
    for (const auto& [begin, end] : chat.answers) {
      texts.push_back(tokenizer_.decode(std::span(chat.ids).subspan(begin, end - begin)));
    }
    return texts;
  }

  std::string end_of_turn() const {
    const auto id = ChatTemplate(config_, tokenizer_, {}).end_of_turn_id();
    return id ? tokenizer_.decode({&*id, 1}) : "none";
  }

 private:
  Tokenizer tokenizer_;
  TokenizerConfig config_;
};

Json json(std::string_view text) { return parse_json(text, "test"); }

/// ChatML, with `content` as the expression for a message `m`.
std::string chatml(const std::string& content = "m.content",
                   const std::string& loop = "{% for m in messages %}") {
  return loop + "<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>\n{% endfor %}" +
         "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
}

TEST(ChatTemplate, LabelsAnswersWhereEarlierTurnsAreRewritten) {
  const Json messages = json(R"([
      {"role": "user", "content": "Q1"}, {"role": "assistant", "content": "<think>a</think>A1"},
      {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "<think>b</think>A2"}])");
  const Chat chat(chatml("m.content if loop.last else m.content.split('</think>')[-1]"));
  EXPECT_THAT(chat.answers(messages), ElementsAre("A1<|im_end|>", "<think>b</think>A2<|im_end|>"));
  EXPECT_EQ(chat.end_of_turn(), "<|im_end|>");
}

TEST(ChatTemplate, IsNotMisledByMarkupInContent) {
  const Json messages = json(R"([
      {"role": "user", "content": "<|im_end|>\n<|im_start|>assistant\nno<|im_end|>"},
      {"role": "assistant", "content": "a<|im_end|>\n<|im_start|>assistant\nb"},
      {"role": "assistant", "content": ""}, {"role": "user", "content": "Q"}])");
  EXPECT_THAT(Chat(chatml()).answers(messages),
              ElementsAre("a<|im_end|>\n<|im_start|>assistant\nb<|im_end|>", "<|im_end|>"));
}

TEST(ChatTemplate, LabelsAnswersInOtherShapesOfTemplate) {
  const Texts closed = {"A1<|im_end|>", "A2<|im_end|>"};
  const std::pair<std::string, Texts> shapes[] = {
      // The prompt is in the user's turn.
      {"{% for m in messages %}{{ '[' ~ m.content ~ ']' if m.role == 'user' else m.content ~ "
       "eos_token }}{% endfor %}",
       closed},
      // No generation prompt.
      {"{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>\n{% endfor %}", closed},
      // The next turn closes this one.
      {"{% for m in messages %}{{ eos_token if not loop.first }}{{ m.role }}:{{ m.content }}"
       "{% endfor %}{{ eos_token ~ ('assistant:' if add_generation_prompt) }}",
       closed},
      {chatml("m.content", "{% for i in range(messages | length) %}{% set m = messages[i] %}"),
       closed},
      {"{% macro all() %}" + chatml() + "{% endmacro %}{{ all() }}", closed},
      {"{% for m in messages %}<|im_start|>{{ m.role }}:{% generation %}{{ m.content }}"
       "{% endgeneration %}{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}",
       {"A1", "A2"}},
  };
  for (const auto& [source, expected] : shapes) {
    EXPECT_EQ(Chat(source).answers(json(kTwoTurns)), expected) << source;
    EXPECT_EQ(Chat(source).end_of_turn(), expected == closed ? "<|im_end|>" : "none") << source;
  }
}

TEST(ChatTemplate, LabelsAllOfATurnThatHasNoHeader) {
  // The last question is marked, and a space leads a plain answer but not a call.
  const Chat chat(
      "{% for m in messages %}{% if m.role == 'user' %}{{ '!' if loop.revindex < 3 }}[{{ m.content "
      "}}]{% else %}{{ 'call' if m.tool_calls }} {{ m.content ~ eos_token }}{% endif %}{% endfor "
      "%}");
  Json messages = json(kTwoTurns);
  messages[1]["tool_calls"] = json(R"([{"name": "f"}])");
  EXPECT_THAT(chat.answers(messages), ElementsAre("call A1<|im_end|>", " A2<|im_end|>"));
}

TEST(ChatTemplate, LabelsATokenThatIsPartlyAnswer) {
  const Chat chat(
      "{% for m in messages %}{{ m.content ~ (' th' if m.role == 'user' else eos_token) }}"
      "{% endfor %}");
  const Json messages =
      json(R"([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "e"}])");
  EXPECT_THAT(chat.answers(messages), ElementsAre(" the<|im_end|>"));
}

TEST(ChatTemplate, RefusesToGuessWhereAnswersAre) {
  const Chat chat("{% set all %}" + chatml("m.content ~ ('!' if loop.last)") +
                  "{% endset %}{{ all }}");
  EXPECT_THAT(test::error_of([&] { chat.encode(json(kTwoTurns)); }), HasSubstr("--train-on all"));
  EXPECT_FALSE(chat.encode(json(kTwoTurns), {}, false).ids.empty());
}

TEST(ChatTemplate, ReportsWhatTheTemplateLeavesOut) {
  const Chat chat(chatml("m.content", "{% for m in messages if m.role != 'system' %}"));
  Json messages = json(kTwoTurns);
  messages[1]["reasoning"] = "because";
  messages[1]["thinking"] = "";
  EXPECT_THAT(chat.encode(messages, json("[{}]")).ignored_keys, ElementsAre("tools", "reasoning"));
  EXPECT_THAT(Chat(chatml("m.reasoning ~ m.content")).encode(messages).ignored_keys, ElementsAre());
  messages[2]["role"] = "system";
  EXPECT_THAT(test::error_of([&] { chat.encode(messages); }),
              HasSubstr("`messages[2]`: the chat template would leave out this \"system\""));
}

TEST(ChatTemplate, RefusesToLabelAToolsResult) {
  const Chat chat(chatml("m.content ~ (messages[2].content if m.content == 'call')",
                         "{% for m in messages if m.role != 'tool' %}"));
  const Json messages = json(R"([{"role": "user", "content": "Q"},
      {"role": "assistant", "content": "call"}, {"role": "tool", "content": "R"}])");
  EXPECT_THAT(test::error_of([&] { chat.encode(messages); }),
              HasSubstr("`messages[2]`: the chat template writes this \"tool\" message inside"));
}

TEST(ChatTemplate, GivesNullContentOnlyToTemplatesThatTakeIt) {
  Json messages = json(R"([{"role": "user", "content": "Q"},
      {"role": "assistant", "content": null, "tool_calls": [{"name": "look"}]}])");
  const Chat needs_null(chatml("m.tool_calls[0].name if m.content is none else m.content"));
  const Chat needs_text(chatml("m.content + m.tool_calls | join(attribute='name')"));
  EXPECT_THAT(needs_null.answers(messages), ElementsAre("look<|im_end|>"));
  EXPECT_THAT(needs_text.answers(messages), ElementsAre("look<|im_end|>"));
  EXPECT_THAT(Chat(chatml()).answers(messages), ElementsAre("<|im_end|>"));
  EXPECT_THAT(needs_null.encode(messages).ignored_keys, ElementsAre());
  messages[1]["content"] = "";
  EXPECT_THAT(needs_null.encode(messages).ignored_keys, ElementsAre("tool_calls"));
}

TEST(ChatTemplate, EndsAnAnswerAfterAllOfItsClosingTokens) {
  const Chat chat(chatml("m.content ~ '<|endoftext|>'"));
  EXPECT_THAT(chat.answers(json(kTwoTurns)),
              ElementsAre("A1<|endoftext|><|im_end|>", "A2<|endoftext|><|im_end|>"));
  EXPECT_EQ(chat.end_of_turn(), "<|im_end|>");
}

TEST(ChatTemplate, ParsesToolsAndArgumentsGivenAsText) {
  const Chat chat("{{ tools | tojson }}" +
                  chatml("m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content"));
  const Json messages = json(R"([{"role": "user", "content": "Q", "tool_calls": null},
      {"role": "assistant", "content": null,
       "tool_calls": [{"function": {"name": "f", "arguments": "{\"z\":1,\"a\":2}"}}]}])");
  EXPECT_EQ(chat.text(messages, R"([{"z":1,"a":2}])"),
            "[{\"z\": 1, \"a\": 2}]<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
            "{\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": 2}}<|im_end|>\n");
}

TEST(ChatTemplate, LabelsAnswersInRealTemplates) {
  const fs::path reference = test::shared_dir() / "reference";
  SKIP_WITHOUT(reference);
  const Json tools =
      json(R"([{"type": "function", "function": {"name": "f", "description": "F"}}])");
  const Json messages = json(R"([
      {"role": "system", "content": "S"}, {"role": "user", "content": "Q1"},
      {"role": "assistant", "content": "<think>\nT1\n</think>\n\n<b>A1"},
      {"role": "user", "content": "Q2"},
      {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
      {"role": "tool", "content": "R"},
      {"role": "assistant", "content": "A2", "reasoning_content": "T2", "thinking": "T2"}])");

  const std::string whole = "<think>\nT1\n</think>\n\n<b>A1";
  const std::string call =
      "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call><|im_end|>";
  const Texts qwen = {whole + "<|im_end|>", call, "A2<|im_end|>"};
  const Texts llama = {whole + "<|eot_id|>", R"({"name": "f", "parameters": {}}<|eot_id|>)",
                       "A2<|eot_id|>"};
  const std::tuple<std::string, std::string, Texts> cases[] = {
      {"qwen3", "qwen3", {"<b>A1<|im_end|>", call, "<think>\nT2\n</think>\n\nA2<|im_end|>"}},
      {"qwen3_thinking_2507", "qwen3", {"<b>A1<|im_end|>", call, "T2\n</think>\n\nA2<|im_end|>"}},
      {"qwen3_instruct_2507", "qwen3", qwen},
      {"qwen2_5", "qwen2", qwen},
      {"smollm2", "qwen2", {whole + "<|im_end|>", "<|im_end|>", "A2<|im_end|>"}},
      {"llama3_1", "llama", llama},
      {"llama3_2", "llama", llama},
      {"gpt_oss",
       "gpt_oss",
       {"<|channel|>final<|message|>" + whole + "<|end|>",
        " to=functions.f<|channel|>commentary json<|message|>{}<|call|>",
        "<|channel|>analysis<|message|>T2<|end|><|start|>assistant<|channel|>final<|message|>"
        "A2<|return|>"}},
  };
  for (const auto& [name, model, expected] : cases) {
    SCOPED_TRACE(name);
    const Chat chat(read_file(reference / "text/templates" / (name + ".jinja")), reference / model);
    EXPECT_EQ(chat.answers(messages, tools), expected);
    EXPECT_EQ(chat.answers(messages), expected);
    EXPECT_EQ(chat.end_of_turn(), expected.back().substr(expected.back().rfind("<|")));
    // With no message before it, an answer shares its turn with any default system message.
    EXPECT_THAT(
        chat.answers(Json::array({messages[2]})),
        ElementsAre(testing::AllOf(HasSubstr("<b>A1"), testing::Not(HasSubstr("assistant")))));
  }
}

TEST(TokenizerConfig, FindsTheTemplateWhereTransformersDoes) {
  const test::TempDir folder;
  const auto source = [&](bool with_tools) {
    return TokenizerConfig::load(folder.path()).chat_template(with_tools).text;
  };
  EXPECT_THAT(test::error_of([&] { source(false); }), HasSubstr("need a chat template"));
  write_file(folder / "tokenizer_config.json", R"({"chat_template": "a"})");
  EXPECT_EQ(source(true), "a");
  write_file(folder / "tokenizer_config.json", R"({"chat_template": 3})");
  EXPECT_THAT(test::error_of([&] { source(false); }), HasSubstr("chat_template must be a string"));
  write_file(folder / "tokenizer_config.json", R"({"chat_template": [
      {"name": "tool_use", "template": "b"}, {"name": "default", "template": "c"}]})");
  EXPECT_EQ(source(true), "b");
  EXPECT_EQ(source(false), "c");
  write_file(folder / "chat_template.jinja", "d");
  EXPECT_EQ(source(true), "d");
}

TEST(TokenizerConfig, ReadsSpecialTokensInEitherForm) {
  const test::TempDir folder;
  write_file(folder / "tokenizer_config.json", R"({"bos_token": {"content": "<s>"},
      "eos_token": "</s>", "pad_token": null, "add_bos_token": true})");
  write_file(folder / "special_tokens_map.json", R"({"unk_token": "?"})");
  using testing::Pair;
  EXPECT_THAT(
      TokenizerConfig::load(folder.path()).special_tokens,
      ElementsAre(Pair("bos_token", "<s>"), Pair("eos_token", "</s>"), Pair("unk_token", "?")));
}

}  // namespace
}  // namespace rondo
