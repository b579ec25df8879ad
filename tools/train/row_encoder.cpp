#include "rondo/tools/train/row_encoder.h"

#include <algorithm>
#include <exception>
#include <mutex>
#include <span>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/models/text/chat_template.h"
#include "rondo/models/text/jinja/strings.h"
#include "rondo/models/text/text_encoder.h"

namespace rondo {
namespace {

constexpr std::string_view kContentFields[] = {"messages", "text", "input_ids"};

// In other trainers these mask or weight tokens, unless they are all ones.
constexpr std::string_view kMaskFields[] = {"attention_mask",  "loss_mask", "completion_mask",
                                            "assistant_masks", "weight",    "loss_weight"};

/// Made once, by the first thread to ask. So is a failure.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(const Make& make) {
    const std::lock_guard lock(mutex_);
    if (!value_ && !error_) {
      try {
        value_.emplace(make());
      } catch (const Error&) {
        error_ = std::current_exception();
      }
    }
    if (error_) std::rethrow_exception(error_);
    return *value_;
  }

 private:
  std::mutex mutex_;
  std::optional<T> value_;
  std::exception_ptr error_;
};

template <class Names>
bool is_one_of(std::string_view name, const Names& names) {
  return std::find(std::begin(names), std::end(names), name) != std::end(names);
}

/// Tables that are saved as JSONL have null where a row lacks a column.
bool has(const Json& row, std::string_view key) {
  return row.contains(key) && !row.at(key).is_null();
}

bool is_all_ones(const Json& value) {
  return std::all_of(value.begin(), value.end(), [](const Json& item) {
    return item.is_boolean() ? item.get<bool>() : item == 1;
  });
}

std::string_view content_field(const Json& row) {
  RONDO_CHECK(row.is_object(), "expected an object, found {:.60}", row.dump());
  std::string_view found;
  for (const std::string_view field : kContentFields) {
    if (!has(row, field)) continue;
    RONDO_CHECK(found.empty(), "the row has both `{}` and `{}`. Keep the one to train on.", found,
                field);
    found = field;
  }
  if (!found.empty()) return found;
  std::string fields;
  for (const auto& [key, value] : row.items()) {
    fields +=
        fmt::format("{}`{}`{}", fields.empty() ? "" : ", ", key, value.is_null() ? " (null)" : "");
  }
  fail("expected `messages`, `text` or `input_ids`, found {:.200}. Rename or convert the fields.",
       fields.empty() ? "no fields" : fields);
}

std::vector<std::int32_t> read_ids(const Json& row, std::string_view field,
                                   std::int64_t vocab_size) {
  const Json& list = row.at(field);
  RONDO_CHECK(list.is_array() && !list.empty(),
              "`{}`: expected a list of one or more integers, found {:.60}", field, list.dump());
  const bool are_labels = field == "labels";
  std::vector<std::int32_t> ids;
  ids.reserve(list.size());
  for (const Json& item : list) {
    RONDO_CHECK(item.is_number_integer(), "`{}[{}]`: expected an integer, found {:.60}", field,
                ids.size(), item.dump());
    const auto id = item.get<double>();  // which, unlike an integer type, cannot wrap round
    RONDO_CHECK(
        (id >= 0 && id < static_cast<double>(vocab_size)) || (are_labels && id == kIgnoredLabel),
        "`{}[{}]`: {} is out of range: expected {}a token id from 0 to {}. Was the data "
        "tokenised for another model?",
        field, ids.size(), item.dump(), are_labels ? "-100 or " : "", vocab_size - 1);
    ids.push_back(static_cast<std::int32_t>(id));
  }
  return ids;
}

}  // namespace

struct RowEncoder::Model {
  const Tokenizer& tokenizer() {
    return tokenizer_.get([&] { return Tokenizer::load(options.model_dir / "tokenizer.json"); });
  }

  const TokenizerConfig& config() {
    return config_.get([&] { return TokenizerConfig::load(options.model_dir); });
  }

  const TextEncoder& text_encoder() {
    return text_encoder_.get([&] { return TextEncoder(config(), tokenizer()); });
  }

  const ChatTemplate& chat_template(bool with_tools) {
    return chat_templates_[with_tools ? 1 : 0].get([&] {
      return ChatTemplate(config(), tokenizer(),
                          {.with_tools = with_tools,
                           .find_answers = options.train_on != TrainOn::all,
                           .now = options.now});
    });
  }

  const DataOptions& options;
  Lazy<Tokenizer> tokenizer_;
  Lazy<TokenizerConfig> config_;
  Lazy<TextEncoder> text_encoder_;
  Lazy<ChatTemplate> chat_templates_[2];
};

RowEncoder::RowEncoder(DataOptions options)
    : options_(std::move(options)), model_(new Model{options_}) {}

RowEncoder::~RowEncoder() = default;

EncodedRow RowEncoder::encode(std::string_view line, std::string_view origin) const {
  try {
    return encode_object(parse_json(line, "the line"));
  } catch (const InputError& error) {
    RONDO_CHECK(jinja::is_utf8(line), "{}: the line is not UTF-8. Save the file in that encoding.",
                origin);
    const std::string_view cause = error.what();
    RONDO_CHECK(!cause.starts_with("the line: "), "{}: {}. Each line must be one JSON object.",
                origin, jinja::replace_text(cause.substr(10), "line 1, column", "column", 1));
    fail("{}: {}", origin, cause);
  }
}

EncodedRow RowEncoder::encode_object(const Json& row) const {
  const std::string_view content = content_field(row);
  EncodedRow encoded = content == "messages" ? encode_conversation(row)
                       : content == "text"   ? encode_text(row)
                                             : encode_ids(row);
  for (const auto& [key, value] : row.items()) {
    if (key == content || value.is_null() || (key == "tools" && content == "messages")) continue;
    if (key == "labels") {
      RONDO_CHECK(content == "input_ids",
                  "`labels` go with `input_ids`, not with `{}`. Remove them.", content);
    } else if (is_one_of(key, kMaskFields)) {
      RONDO_CHECK(
          is_all_ones(value),
          "`{}`: masks and weights are not supported. Remove the field and any padding, and "
          "give `input_ids` with -100 in `labels` for the tokens to leave out.",
          key);
    } else {
      encoded.warnings.push_back(fmt::format("with the field `{:.60}`, which is not used", key));
    }
  }
  return encoded;
}

EncodedRow RowEncoder::encode_ids(const Json& row) const {
  EncodedRow encoded{.input_ids = read_ids(row, "input_ids", options_.vocab_size)};
  encoded.labels =
      has(row, "labels") ? read_ids(row, "labels", options_.vocab_size) : encoded.input_ids;
  RONDO_CHECK(
      encoded.labels.size() == encoded.input_ids.size(),
      "`labels` has {} items and `input_ids` has {}: expected one label for each token, not "
      "shifted, with -100 for those to leave out",
      encoded.labels.size(), encoded.input_ids.size());
  return encoded;
}

EncodedRow RowEncoder::encode_text(const Json& row) const {
  const Json& text = row.at("text");
  RONDO_CHECK(text.is_string(), "`text`: expected a string, found {:.60}", text.dump());
  EncodedRow encoded{.input_ids =
                         model_->text_encoder().encode(text.get_ref<const std::string&>())};
  check_tokens(encoded, "text");
  encoded.labels = encoded.input_ids;
  return encoded;
}

EncodedRow RowEncoder::encode_conversation(const Json& row) const {
  const auto conversation = Conversation::parse(row.at("messages"), row.value("tools", Json()));
  const ChatTemplate& chat_template = model_->chat_template(conversation.tools.truthy());
  EncodedChat chat = chat_template.encode(conversation);
  EncodedRow encoded{.input_ids = std::move(chat.ids),
                     .end_of_turn_id = chat_template.end_of_turn_id()};
  check_tokens(encoded, "messages");

  if (options_.train_on == TrainOn::all) chat.answers = {{0, encoded.input_ids.size()}};
  if (options_.train_on == TrainOn::last && !chat.answers.empty()) {
    chat.answers = {chat.answers.back()};
  }
  encoded.labels.assign(encoded.input_ids.size(), kIgnoredLabel);
  for (const auto& [begin, end] : chat.answers) {
    std::copy_n(encoded.input_ids.begin() + begin, end - begin, encoded.labels.begin() + begin);
  }

  for (const std::string& key : chat.ignored_keys) {
    encoded.warnings.push_back(
        fmt::format("with `{}`, which the chat template ignores, so it is not trained on", key));
  }
  if (!encoded.end_of_turn_id) {
    encoded.warnings.emplace_back(
        "whose last answer the chat template ends with no special token, so the model may not "
        "learn to stop");
  }
  return encoded;
}

void RowEncoder::check_tokens(const EncodedRow& row, std::string_view field) const {
  RONDO_CHECK(!row.input_ids.empty(), "`{}` gives no tokens. Remove the row.", field);
  const std::int32_t largest = *std::max_element(row.input_ids.begin(), row.input_ids.end());
  RONDO_CHECK(largest < options_.vocab_size,
              "`{}`: the token '{}' has id {}, which is out of range: the model's ids are 0 to {}. "
              "Does the tokenizer in {} belong to this model?",
              field, model_->tokenizer().decode({&largest, 1}), largest, options_.vocab_size - 1,
              options_.model_dir.string());
}

}  // namespace rondo
