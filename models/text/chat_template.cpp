#include "rondo/models/text/chat_template.h"

#include <algorithm>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/operators.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo {
namespace {

using jinja::Entries;
using jinja::Value;

constexpr std::size_t kNowhere = std::string_view::npos;

// The sample's answers. No header starts like these, and no template has them in its own text.
constexpr std::string_view kEarlierAnswer = "Zanzibar quartz";
constexpr std::string_view kLastAnswer = "Zeppelin quince";
constexpr std::size_t kEarlierIndex = 1;
constexpr std::size_t kLastIndex = 3;

// Where data sets keep text that the model should learn, and that only some templates read.
constexpr const char* kOptionalKeys[] = {"reasoning_content", "reasoning",  "thinking",
                                         "thought",           "tool_calls", "function_call"};

Conversation sample_conversation(bool with_tools) {
  const auto message = [](const char* role, std::string_view content) {
    return Value(Entries{{"role", role}, {"content", content}});
  };
  Conversation sample{.messages = {message("user", "One?"), message("assistant", kEarlierAnswer),
                                   message("user", "Two?"), message("assistant", kLastAnswer)}};
  if (with_tools) {
    const Value parameters(Entries{{"type", "object"}, {"properties", Value(Entries())}});
    const Value function(Entries{{"name", "f"}, {"description", "F."}, {"parameters", parameters}});
    sample.tools = Value::list({Value(Entries{{"type", "function"}, {"function", function}})});
  }
  return sample;
}

Value with_content(const Value& message, const Value& content) {
  Entries entries = message.entries();
  jinja::set_entry(entries, "content", content);
  return Value(std::move(entries));
}

bool has_null_content(const Value& message) { return message.find("content")->is_none(); }

std::size_t common_prefix(std::string_view a, std::string_view b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

/// What the template's loop wrote for `message`, if just one pass of one loop wrote anything.
std::optional<ByteRange> traced_turn(const jinja::Rendering& rendering, const Value& message) {
  std::optional<ByteRange> turn;
  for (const jinja::Rendering::Pass& pass : rendering.passes) {
    if (pass.item.identity() != message.identity()) continue;
    if (turn) return std::nullopt;
    turn = ByteRange{pass.begin, pass.end};
  }
  return turn;
}

/// Whether the turn lacks the name of the first tool that `message` calls.
bool drops_tool_calls(const jinja::Rendering& rendering, const Value& message) {
  const Value* calls = message.find("tool_calls");
  const auto turn = calls != nullptr ? traced_turn(rendering, message) : std::nullopt;
  if (!turn) return false;
  const Value& call = calls->items().front();
  const Value* function = call.find("function");
  const std::string& name = (function != nullptr ? *function : call).find("name")->string();
  return jinja::find_text(rendering.text, name, turn->begin) >= turn->end;
}

EncodedChat::Answer tokens_touching(const std::vector<ByteRange>& offsets, ByteRange bytes) {
  const auto begin = std::partition_point(
      offsets.begin(), offsets.end(), [&](ByteRange token) { return token.end <= bytes.begin; });
  const auto end = std::partition_point(begin, offsets.end(), [&](ByteRange token) {
    return token.begin < bytes.end && bytes.begin < bytes.end;
  });
  return {static_cast<std::size_t>(begin - offsets.begin()),
          static_cast<std::size_t>(end - offsets.begin())};
}

template <class Encode>
auto with_suitable_content(const Conversation& conversation, const jinja::Template& chat_template,
                           const Encode& encode) {
  if (std::none_of(conversation.messages.begin(), conversation.messages.end(), has_null_content)) {
    return encode(conversation);
  }
  // Beside tool calls, some templates need null content. Others fail on it, or write "None".
  try {
    if (chat_template.mentions("tool_calls")) return encode(conversation);
  } catch (const InputError&) {
    // A fault of another kind will come up again.
  }
  Conversation filled = conversation;
  for (Value& message : filled.messages) {
    if (has_null_content(message)) message = with_content(message, "");
  }
  return encode(filled);
}

}  // namespace

ChatTemplate::ChatTemplate(const TokenizerConfig& config, Tokenizer tokenizer,
                           const ChatOptions& options)
    : tokenizer_(std::move(tokenizer)),
      options_(options),
      origin_(config.chat_template(options.with_tools).origin),
      template_(config.chat_template(options.with_tools).text, origin_),
      variables_(config.special_tokens.begin(), config.special_tokens.end()) {
  for (const auto& [name, value] : options.variables) {
    RONDO_CHECK(name != "messages" && name != "tools" && name != "add_generation_prompt" &&
                    name != "eos_token",
                "`{}` cannot be a template's argument, since Rondo sets it. Leave it out.", name);
    variables_[name] = value;
  }
  variables_.emplace("documents", Value::none());
  study_sample();
}

std::vector<std::string> ChatTemplate::unread_variables() const {
  std::vector<std::string> names;
  for (const auto& entry : options_.variables) {
    if (!template_.mentions(entry.first)) names.push_back(entry.first);
  }
  return names;
}

jinja::Rendering ChatTemplate::render(std::span<const Value> messages, const Value& tools,
                                      bool add_generation_prompt) const {
  jinja::Variables variables = variables_;
  variables["messages"] = Value::list({messages.begin(), messages.end()});
  variables["tools"] = tools;
  variables["add_generation_prompt"] = add_generation_prompt;
  return template_.render(variables, options_.now);
}

void ChatTemplate::study_sample() {
  const Conversation sample = sample_conversation(options_.with_tools);
  const jinja::Rendering rendering = render(sample.messages, sample.tools);
  const std::string_view text = rendering.text;
  const Encoding encoding = tokenizer_.encode_with_offsets(text);
  const auto eos = variables_.find("eos_token");
  const std::int32_t eos_id =
      eos != variables_.end() ? tokenizer_.token_id(eos->second.string()).value_or(-1) : -1;

  const auto is_special = [&](std::size_t i) {
    return tokenizer_.is_special(encoding.ids[i]) || encoding.ids[i] == eos_id;
  };
  // The index of the special token that closes a message, or the number of tokens. Of several in a
  // row it is the last in the turn.
  const auto closing_token = [&](std::size_t index) {
    const Value& message = sample.messages[index];
    const std::string& answer = message.find("content")->string();
    const std::size_t at = text.find(answer);
    RONDO_CHECK(at != kNowhere, "{}: the template does not write the assistant's `content`",
                origin_);
    const std::size_t count = encoding.ids.size();
    const std::size_t turn_end = traced_turn(rendering, message).value_or(ByteRange()).end;
    std::size_t i = tokens_touching(encoding.offsets, {at, at + answer.size()}).end;
    while (i < count && !is_special(i)) ++i;
    while (i + 1 < count && is_special(i + 1) && encoding.offsets[i + 1].end <= turn_end) ++i;
    return i;
  };
  if (const std::size_t i = closing_token(kLastIndex); i < encoding.ids.size()) {
    end_of_turn_id_ = encoding.ids[i];
  }
  if (!options_.find_answers) return;

  const auto ending_of = [&](ByteRange turn, std::size_t index) -> Ending {
    const std::size_t i = closing_token(index);
    if (i == encoding.ids.size()) return {};
    const std::size_t end = encoding.offsets[i].end;
    if (end <= turn.end) return {.excess = std::string(text.substr(end, turn.end - end))};
    if (encoding.ids[i] != end_of_turn_id_) return {};  // it is the next header
    return {.remainder = std::string(text.substr(turn.end, end - turn.end))};
  };
  const ByteRange earlier = find_turn(sample, rendering, kEarlierIndex);
  const ByteRange last = find_turn(sample, rendering, kLastIndex);
  earlier_ending_ = ending_of(earlier, kEarlierIndex);
  last_ending_ = ending_of(last, kLastIndex);

  const std::string prompt =
      render(std::span(sample.messages).first(kLastIndex), sample.tools, true).text;
  const std::size_t before_turn = std::min(last.begin, prompt.size());
  RONDO_CHECK(common_prefix(prompt, text) >= before_turn,
              "{}: cannot tell where answers start, since the template writes a question "
              "differently once it is answered. Use --train-on all, or another template.",
              origin_);
  const std::string_view turn = text.substr(earlier.begin, earlier.end - earlier.begin);
  prompt_ = prompt.substr(before_turn);
  // Some templates have no generation prompt, and yet a header.
  if (const std::string_view header = turn.substr(0, turn.find(kEarlierAnswer));
      !template_.mentions("add_generation_prompt") && !jinja::strip(header).empty()) {
    prompt_ = header;
  }
  header_ = prompt_.substr(0, common_prefix(prompt_, turn));
}

ByteRange ChatTemplate::find_turn(const Conversation& conversation,
                                  const jinja::Rendering& rendering, std::size_t index) const {
  if (const auto turn = traced_turn(rendering, conversation.messages[index])) return *turn;
  // The template loops over indices, or builds its text in a variable. Prefixes still serve if it
  // leaves earlier turns alone.
  const auto prefix_size = [&](std::size_t count) -> std::size_t {
    if (count == 0) return 0;
    const std::string prefix =
        render(std::span(conversation.messages).first(count), conversation.tools).text;
    RONDO_CHECK(rendering.text.starts_with(prefix),
                "{}: cannot tell which text the template writes for an assistant message. Use "
                "--train-on all, or a template that writes each message in a loop over them.",
                origin_);
    return prefix.size();
  };
  const std::size_t begin = prefix_size(index);
  return {begin, std::max(begin, prefix_size(index + 1))};
}

ByteRange ChatTemplate::find_answer(std::string_view text, ByteRange turn, bool is_first,
                                    bool is_last) const {
  std::string_view answer = text.substr(turn.begin, turn.end - turn.begin);
  // The first turn may have BOS or a default system message before its header.
  if (const std::size_t at = jinja::find_text(answer, header_); is_first && at != kNowhere) {
    answer.remove_prefix(at);
  }
  answer.remove_prefix(answer.starts_with(prompt_) ? prompt_.size()
                                                   : common_prefix(answer, header_));
  ByteRange range{turn.end - answer.size(), turn.end};
  const Ending& ending = is_last ? last_ending_ : earlier_ending_;
  if (answer.ends_with(ending.excess)) range.end -= ending.excess.size();
  if (text.substr(range.end).starts_with(ending.remainder)) range.end += ending.remainder.size();
  return range;
}

ByteRange ChatTemplate::locate(const Conversation& conversation, const jinja::Rendering& rendering,
                               std::size_t index) const {
  const Value& message = conversation.messages[index];
  if (const auto turn = traced_turn(rendering, message)) return *turn;
  // System messages are often written outside the loop. Then other content gives another text.
  jinja::Items messages = conversation.messages;
  messages[index] = with_content(message, "x" + message.find("content")->string() + "x");
  const std::string changed = render(messages, conversation.tools).text;
  RONDO_CHECK(changed != rendering.text,
              "`messages[{}]`: the chat template would leave out this \"{}\" message. Give it "
              "another role or place, or remove it.",
              index, message.find("role")->string());
  const std::size_t at = common_prefix(changed, rendering.text);
  return {at, at + 1};
}

std::vector<std::string> ChatTemplate::ignored_keys(const Conversation& conversation,
                                                    const jinja::Rendering& rendering) const {
  std::vector<std::string> keys;
  if (conversation.tools.truthy() && !template_.mentions("tools")) keys.emplace_back("tools");
  for (const std::string_view key : kOptionalKeys) {
    const auto is_ignored = [&, name = Value(key)](const Value& message) {
      const Value* value = message.find(name);
      return value != nullptr && value->truthy() &&
             (!template_.mentions(key) ||
              (key == "tool_calls" && drops_tool_calls(rendering, message)));
    };
    if (std::any_of(conversation.messages.begin(), conversation.messages.end(), is_ignored)) {
      keys.emplace_back(key);
    }
  }
  return keys;
}

EncodedChat ChatTemplate::encode_as_given(const Conversation& conversation) const {
  const jinja::Rendering rendering = render(conversation.messages, conversation.tools);
  // The template writes any BOS itself, so the tokenizer adds none.
  Encoding encoding = tokenizer_.encode_with_offsets(rendering.text);
  EncodedChat chat{.ids = std::move(encoding.ids),
                   .ignored_keys = ignored_keys(conversation, rendering)};
  const std::size_t count = conversation.messages.size();
  bool is_first = true;  // but for system messages
  ByteRange answer;      // the latest
  for (std::size_t i = 0; i < count; ++i) {
    const Value& message = conversation.messages[i];
    const std::string& role = message.find("role")->string();
    if (message.find("tool_calls") == nullptr) {
      const ByteRange place = locate(conversation, rendering, i);
      RONDO_CHECK(role == "assistant" || place.begin < answer.begin || place.end > answer.end,
                  "`messages[{}]`: the chat template writes this \"{}\" message inside the "
                  "assistant's turn, where it would be trained on. Use --train-on all, or another "
                  "template.",
                  i, role);
    }
    if (options_.find_answers && role == "assistant") {
      const ByteRange turn = find_turn(conversation, rendering, i);
      answer = find_answer(rendering.text, turn, is_first, i + 1 == count);
      if (conversation.is_trained[i])
        chat.answers.push_back(tokens_touching(encoding.offsets, answer));
    }
    is_first = is_first && role == "system";
  }
  return chat;
}

std::vector<std::int32_t> ChatTemplate::encode_prompt(const Conversation& conversation) const {
  const auto encoded = [&](const Conversation& given) {
    return tokenizer_.encode(render(given.messages, given.tools, true).text);
  };
  return with_suitable_content(conversation, template_, encoded);
}

EncodedChat ChatTemplate::encode(const Conversation& conversation) const {
  return with_suitable_content(conversation, template_,
                               [&](const Conversation& given) { return encode_as_given(given); });
}

}  // namespace rondo
