#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/models/text/conversation.h"
#include "rondo/models/text/jinja/template.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/models/text/tokenizer_config.h"

namespace rondo {

struct ChatOptions {
  /// Whether the conversations have tools, for which a model may have another template.
  bool with_tools = false;
  /// Off, `answers` stays empty, and a template need not show where they are.
  bool find_answers = true;
  /// The time for a template that writes today's date.
  std::time_t now = 0;
  /// The template's own, such as `enable_thinking`.
  jinja::Variables variables = {};
};

struct EncodedChat {
  /// The tokens [begin, end).
  struct Answer {
    std::size_t begin;
    std::size_t end;
  };

  /// Those of transformers' `apply_chat_template`.
  std::vector<std::int32_t> ids;
  /// For each message to train on, what follows its generation prompt, through its end-of-turn
  /// token. A token that is partly prompt and partly answer belongs to the answer.
  std::vector<Answer> answers;
  /// Keys with reasoning or tools in them that the template does not write.
  std::vector<std::string> ignored_keys;
};

/// Turns conversations into tokens, and finds the answers among them. Threads may share one.
///
/// Comparing the renderings of a conversation's prefixes would not do: Qwen3's template, for one,
/// writes a turn differently once another follows it. So the conversation is rendered once, and the
/// interpreter reports what the template's loop wrote for each message. A sample conversation shows
/// which part of that is the header, and which part follows the end-of-turn token.
class ChatTemplate {
 public:
  ChatTemplate(const TokenizerConfig& config, Tokenizer tokenizer, const ChatOptions& options);

  EncodedChat encode(const Conversation& conversation) const;
  /// The tokens after which the model answers.
  std::vector<std::int32_t> encode_prompt(const Conversation& conversation) const;

  /// The special token that ends the last answer, where the template writes one.
  std::optional<std::int32_t> end_of_turn_id() const { return end_of_turn_id_; }
  /// Those of ChatOptions that it has no use for.
  std::vector<std::string> unread_variables() const;

 private:
  /// How a turn's end differs from its answer's. At most one of these is not empty.
  struct Ending {
    /// What the turn has after the end-of-turn token.
    std::string excess;
    /// What follows the turn, through the end-of-turn token.
    std::string remainder;
  };

  jinja::Rendering render(std::span<const jinja::Value> messages, const jinja::Value& tools,
                          bool add_generation_prompt = false) const;
  void study_sample();
  /// What the template wrote for one message.
  ByteRange find_turn(const Conversation& conversation, const jinja::Rendering& rendering,
                      std::size_t index) const;
  ByteRange find_answer(std::string_view text, ByteRange turn, bool is_first, bool is_last) const;
  /// Some of the bytes that a message gave. Throws if the template leaves it out.
  ByteRange locate(const Conversation& conversation, const jinja::Rendering& rendering,
                   std::size_t index) const;
  std::vector<std::string> ignored_keys(const Conversation& conversation,
                                        const jinja::Rendering& rendering) const;
  EncodedChat encode_as_given(const Conversation& conversation) const;

  Tokenizer tokenizer_;
  ChatOptions options_;
  std::string origin_;
  jinja::Template template_;
  /// The special tokens, and then the options' own.
  jinja::Variables variables_;

  std::optional<std::int32_t> end_of_turn_id_;
  /// The part of the generation prompt that is written in the assistant's turn.
  std::string prompt_;
  /// The start of `prompt_` that earlier turns have too: without Qwen3's "<think>", say.
  std::string header_;
  Ending earlier_ending_;
  Ending last_ending_;
};

}  // namespace rondo
