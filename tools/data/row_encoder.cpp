#include "rondo/tools/data/row_encoder.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/models/batch.h"
#include "rondo/models/text/chat_template.h"
#include "rondo/models/text/jinja/from_json.h"
#include "rondo/models/text/jinja/strings.h"
#include "rondo/models/text/text_encoder.h"
#include "rondo/tools/data/example.h"
#include "rondo/tools/data/pair_rows.h"

namespace rondo {
namespace {

// Each set of a template's arguments needs the template studied anew. Few rows bring their own.
constexpr std::size_t kMostTemplates = 256;

/// Made once, by the first thread to ask. So is a failure.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(const Make& make) {
    const std::lock_guard lock(mutex_);
    if (!value_ && problem_.empty()) {
      try {
        value_.emplace(make());
      } catch (const InputError& error) {
        problem_ = error.what();
      }
    }
    if (!value_) throw UnusableModel(problem_);
    return *value_;
  }

 private:
  std::mutex mutex_;
  std::optional<T> value_;
  std::string problem_;
};

Json parse_argument(const std::string& name, const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  if (text == "None") return nullptr;
  RONDO_CHECK(jinja::is_utf8(name + text), "--template-arg {} is not UTF-8", name);
  return Json::accept(text) ? parse_json(text, "--template-arg " + name) : Json(text);
}

Sequence labelled(std::vector<std::int32_t> ids, std::span<const EncodedChat::Answer> answers) {
  Sequence sequence{std::move(ids)};
  sequence.labels.assign(sequence.input_ids.size(), kIgnoredLabel);
  for (const auto& [begin, end] : answers)
    std::copy_n(sequence.input_ids.begin() + begin, end - begin, sequence.labels.begin() + begin);
  return sequence;
}

void warn_of_unread(const ChatTemplate& chat, std::vector<std::string>& warnings) {
  for (const std::string& name : chat.unread_variables())
    warnings.push_back(fmt::format("given `{:.60}`, which the chat template never reads", name));
}

template <class Encode>
auto with_origin(std::string_view json, std::string_view origin, const Encode& encode) {
  try {
    return encode();
  } catch (const UnusableModel& error) {
    fail<UnusableModel>("{}: {}", origin, error.what());
  } catch (const InputError& error) {
    RONDO_CHECK(jinja::is_utf8(json),
                "{}: the text is not UTF-8. Save the file in that encoding, or give its own, such "
                "as --encoding windows-1252.",
                origin);
    const std::string_view cause = error.what();
    const bool is_one_line = json.find('\n') == std::string_view::npos;
    RONDO_CHECK(!cause.starts_with("the row: "), "{}: {}. Each row must be one JSON object.",
                origin,
                is_one_line ? jinja::replace_text(cause.substr(9), "line 1, column", "column", 1)
                            : jinja::replace_text(cause.substr(9), "at line", "at its line", 1));
    fail("{}: {}", origin, cause);
  }
}

}  // namespace

std::optional<std::string> read_chat_template(const ReadOptions& options) {
  const std::filesystem::path& file = options.chat_template;
  if (file.empty()) return std::nullopt;
  if (file.extension() == ".json") {
    const Json text = read_json_object(file).value("chat_template", Json());
    RONDO_CHECK(text.is_string(),
                "{}: expected a string as `chat_template`. Give --chat-template a Jinja file.",
                file.string());
    return text.get<std::string>();
  }
  // As Python reads a text file. A mark would be trained on at the start of every row.
  std::string text = jinja::replace_text(read_file(file), "\r\n", "\n", -1);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

class RowEncoder::Model {
 public:
  explicit Model(const DataOptions& options) : options_(options) {
    for (const auto& [name, text] : options.read.template_args)
      arguments_[name] = parse_argument(name, text);
  }

  std::int64_t vocab_size() const { return options_.vocab_size; }

  EncodedRow encode(Example example) {
    EncodedRow row{.is_document = example.kind == RowKind::document,
                   .warnings = std::move(example.warnings),
                   .renamed = std::move(example.renamed)};
    if (example.is_passed_over) return row;
    if (example.kind == RowKind::ids) {
      row.sequences.push_back({std::move(example.input_ids), std::move(example.labels)});
      return row;
    }
    if (example.kind == RowKind::conversation) {
      add_conversation(example, row);
    } else {
      auto [ids, prompt] = text_encoder().encode(example.prompt, example.text);
      const EncodedChat::Answer labels{options_.train_on == TrainOn::all ? 0 : prompt, ids.size()};
      row.sequences.push_back(labelled(std::move(ids), {&labels, 1}));
    }
    for (const Sequence& sequence : row.sequences) check_tokens(sequence.input_ids, example.field);
    return row;
  }

  bool has_pairs() const { return options_.has_pairs; }

  EncodedRow encode_pair(const Json& row, const Columns& columns) {
    FieldSet renamed;
    const Columns plain;
    const auto [first, second] = split_pair(row, columns, renamed);
    const auto encode_answer = [&](const Json& own) {
      Example example = read_example(own, plain, vocab_size());
      // A question's `history` is no part of its answer.
      if (std::vector<bool>& is_trained = example.conversation.is_trained;
          own.contains("response") && !is_trained.empty())
        std::fill(is_trained.begin(), is_trained.end() - 1, false);
      return encode(std::move(example));
    };
    EncodedRow pair = encode_answer(first);
    pair.renamed = renamed;
    if (pair.sequences.empty()) return pair;
    pair.sequences.push_back(encode_answer(second).sequences.at(0));
    if (first == second)
      pair.warnings.emplace_back("whose two answers are the same, and teach nothing");
    return pair;
  }

  Prompt encode_prompt(Example example) {
    RONDO_CHECK(!example.is_passed_over, "the prompt is empty, or has the weight 0");
    if (example.kind == RowKind::ids) return {.ids = std::move(example.input_ids)};
    Prompt prompt{.is_chat = example.kind == RowKind::conversation,
                  .warnings = std::move(example.warnings)};
    if (prompt.is_chat) {
      const ChatTemplate chat = chat_template(example);
      jinja::Items& messages = example.conversation.messages;
      if (messages.back().find("role")->string() == "assistant") messages.pop_back();
      RONDO_CHECK(!messages.empty(), "`{}` has no message to answer", example.field);
      prompt.ids = chat.encode_prompt(example.conversation);
      prompt.end_of_turn_id = chat.end_of_turn_id();
      warn_of_unread(chat, prompt.warnings);
    } else {
      prompt.ids = text_encoder().encode_start(example.kind == RowKind::document ? example.text
                                                                                 : example.prompt);
    }
    check_tokens(prompt.ids, example.field);
    return prompt;
  }

 private:
  const Tokenizer& tokenizer() {
    return tokenizer_.get([&] { return Tokenizer::load(options_.model_dir / "tokenizer.json"); });
  }

  const TokenizerConfig& config() {
    return config_.get([&] {
      TokenizerConfig config = TokenizerConfig::load(options_.model_dir);
      if (const std::optional<std::string> text = read_chat_template(options_.read))
        config.chat_templates = {{"default", {*text, options_.read.chat_template.string()}}};
      return config;
    });
  }

  const TextEncoder& text_encoder() {
    return text_encoder_.get([&] { return TextEncoder(config(), tokenizer()); });
  }

  ChatTemplate make_template(bool with_tools, const Json& arguments) {
    ChatOptions chat{.with_tools = with_tools,
                     .find_answers = options_.train_on != TrainOn::all,
                     .now = options_.read.template_time.value_or(0)};
    for (const auto& [name, value] : arguments.items())
      chat.variables[name] = jinja::from_json(value);
    return {config(), tokenizer(), chat};
  }

  ChatTemplate chat_template(const Example& example) {
    const bool with_tools = example.conversation.tools.truthy();
    const ChatTemplate& usual =
        templates_[with_tools ? 1 : 0].get([&] { return make_template(with_tools, arguments_); });
    if (example.template_args.empty()) return usual;
    Json arguments = arguments_;
    arguments.update(example.template_args);
    const std::pair key(with_tools, arguments.dump());
    const std::lock_guard lock(mutex_);
    if (rows_own_templates_.size() == kMostTemplates) rows_own_templates_.clear();
    if (!rows_own_templates_.contains(key))
      rows_own_templates_.emplace(key, make_template(with_tools, arguments));
    return rows_own_templates_.at(key);
  }

  void add_conversation(const Example& example, EncodedRow& row) {
    const ChatTemplate chat = chat_template(example);
    const Conversation& whole = example.conversation;
    std::vector<std::size_t> trained;
    for (std::size_t i = 0; i < whole.messages.size(); ++i) {
      if (whole.is_trained[i]) trained.push_back(i);
    }
    if (options_.train_on == TrainOn::last && !trained.empty()) trained = {trained.back()};

    std::set<std::string> ignored;
    const auto add = [&](const Conversation& conversation) {
      EncodedChat encoded = chat.encode(conversation);
      ignored.insert(encoded.ignored_keys.begin(), encoded.ignored_keys.end());
      if (options_.train_on == TrainOn::all) encoded.answers = {{0, encoded.ids.size()}};
      row.sequences.push_back(labelled(std::move(encoded.ids), encoded.answers));
    };
    // An answer is served with nothing after it, and some templates then write it differently.
    if (!trained.empty() && (options_.train_on == TrainOn::last || options_.read.split_turns)) {
      for (const std::size_t index : trained) add(whole.up_to_answer(index));
    } else {
      add(whole);
    }

    row.end_of_turn_id = chat.end_of_turn_id();
    for (const std::string& key : ignored) {
      row.warnings.push_back(
          fmt::format("with `{}`, which the chat template ignores, so it is not trained on", key));
    }
    warn_of_unread(chat, row.warnings);
    if (!row.end_of_turn_id) {
      row.warnings.emplace_back(
          "whose last answer the chat template ends with no special token, so the model may not "
          "learn to stop");
    }
  }

  void check_tokens(const std::vector<std::int32_t>& ids, std::string_view field) {
    RONDO_CHECK(!ids.empty(), "`{}` gives no tokens. Remove the row.", field);
    const std::int32_t largest = std::ranges::max(ids);
    RONDO_CHECK(
        largest < options_.vocab_size,
        "`{}`: the token '{}' has id {}, which is out of range: the model's ids are 0 to {}. "
        "Does the tokenizer in {} belong to this model?",
        field, tokenizer().decode({&largest, 1}), largest, options_.vocab_size - 1,
        options_.model_dir.string());
  }

  const DataOptions& options_;
  Json arguments_ = Json::object();
  Lazy<Tokenizer> tokenizer_;
  Lazy<TokenizerConfig> config_;
  Lazy<TextEncoder> text_encoder_;
  Lazy<ChatTemplate> templates_[2];
  std::mutex mutex_;
  std::map<std::pair<bool, std::string>, ChatTemplate> rows_own_templates_;
};

RowEncoder::RowEncoder(const DataOptions& options, const Columns& columns)
    : columns_(columns), model_(std::make_unique<Model>(options)) {}

RowEncoder::~RowEncoder() = default;

EncodedRow RowEncoder::encode(std::string_view json, std::string_view origin) const {
  return with_origin(json, origin, [&] {
    if (model_->has_pairs()) return model_->encode_pair(parse_row(json), columns_);
    return model_->encode(read_example(parse_row(json), columns_, model_->vocab_size()));
  });
}

Prompt RowEncoder::encode_prompt(std::string_view json, std::string_view origin,
                                 const std::function<void(Json&)>& adjust) const {
  return with_origin(json, origin, [&] {
    Json row = parse_row(json);
    adjust(row);
    return model_->encode_prompt(read_example(row, columns_, model_->vocab_size()));
  });
}

}  // namespace rondo
