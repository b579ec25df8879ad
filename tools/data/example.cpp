#include "rondo/tools/data/example.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/models/batch.h"
#include "rondo/models/text/jinja/from_json.h"

namespace rondo {
namespace {

constexpr std::string_view kLabelMasks[] = {"loss_mask", "completion_mask", "assistant_masks"};

Json message_of(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

class ExampleReader {
 public:
  ExampleReader(const Json& row, const Columns& columns, std::int64_t vocab_size)
      : row_(row), columns_(columns), vocab_size_(vocab_size) {
    RONDO_CHECK(row.is_object(), "expected an object, found {:.60}", row.dump());
    for (auto item = row.begin(); item != row.end(); ++item) {
      const Columns::Meaning meaning = columns.meaning_of(item.key());
      if (meaning.field.empty()) continue;
      if (meaning.rank == Columns::Meaning::renamed) example_.renamed.insert(meaning.field);
      const Given given{item.key(), &item.value(), meaning.rank};
      const auto [other, is_new] = given_.emplace(meaning.field, given);
      if (is_new) continue;
      // Tables that were joined may have both "Text" and "text", one of them empty.
      const auto claim = [](const Given& one) {
        return std::tuple(one.rank == Columns::Meaning::renamed, !is_blank(*one.value), one.rank);
      };
      RONDO_CHECK(claim(given) != claim(other->second) || is_blank(*given.value),
                  "the row has both `{}` and `{}`. Rename one.", other->second.key, given.key);
      if (claim(given) > claim(other->second)) other->second = given;
    }
  }

  Example read() && {
    choose_shape();
    example_.kind = shape_->kind;
    example_.field = shape_->content;
    check_other_fields();
    const bool has_question = shape_->question.empty() || has(shape_->question) ||
                              (shape_->kind == RowKind::exchange && has("input"));
    if (!has(shape_->content)) pass_over(shape_->content);
    if (!has_question) pass_over(shape_->question);
    if (example_.is_passed_over) return std::move(example_);

    switch (shape_->kind) {
      case RowKind::ids:
        read_tokens();
        break;
      case RowKind::document:
        example_.text = text_of("text");
        break;
      case RowKind::conversation:
        set_conversation(decoded(shape_->content), key_of(shape_->content));
        break;
      case RowKind::completion:
        read_completion();
        break;
      case RowKind::exchange:
        read_exchange();
        break;
    }
    return std::move(example_);
  }

 private:
  struct Given {
    std::string_view key;
    const Json* value;
    Columns::Meaning::Rank rank;
  };

  bool has(std::string_view field) const {
    const auto found = given_.find(field);
    return found != given_.end() && !is_blank(*found->second.value);
  }
  const Json& value_of(std::string_view field) const { return *given_.at(field).value; }
  std::string_view key_of(std::string_view field) const { return given_.at(field).key; }

  // A list or an object may be given as its JSON text, as it is in a CSV file.
  Json decoded(std::string_view field) const {
    if (!has(field)) return nullptr;
    if (!value_of(field).is_string()) return value_of(field);
    const auto& text = value_of(field).get_ref<const std::string&>();
    RONDO_CHECK(!text.starts_with("[{'"),
                "`{}` is in Python's notation, not JSON. Write the column with json.dumps, or save "
                "the table as JSONL or Parquet.",
                key_of(field));
    return parse_json(text, fmt::format("`{}`", key_of(field)));
  }

  std::string text_of(std::string_view field) const {
    if (!has(field)) return {};
    const Json& value = value_of(field);
    if (value.is_number()) return value.dump();
    RONDO_CHECK(value.is_string(), "`{}`: expected a string, found {:.60}", key_of(field),
                value.dump());
    return value.get<std::string>();
  }

  void choose_shape() {
    FieldSet named;
    FieldSet filled;
    for (const auto& entry : given_) {
      named.insert(entry.first);
      if (has(entry.first)) filled.insert(entry.first);
    }
    // With an empty cell, a row still has its table's shape, if that explains all that it holds.
    const auto fit = [&](const RowShape* shape) {
      const auto uses = [&](std::string_view field) { return shape->uses(field); };
      const bool is_whole =
          has(shape->content) && (shape->question.empty() || has(shape->question));
      return std::tuple(std::ranges::count_if(example_.renamed, uses), is_whole,
                        is_whole ? 0 : std::ranges::count_if(filled, uses));
    };
    std::vector<const RowShape*> shapes = columns_.shapes_of(named);
    std::erase_if(shapes, [&](const RowShape* shape) { return !named.contains(shape->content); });
    if (shapes.empty()) refuse_fields();
    shape_ = std::ranges::max(shapes, {}, fit);
    if (fit(shape_) == std::tuple(0, false, 0) && !filled.empty()) refuse_fields();
    for (const std::string_view rival : {"text", "input_ids"}) {
      RONDO_CHECK(!has(rival) || shape_->uses(rival) || std::get<0>(fit(shape_)) > 0,
                  "the row has both `{0}` and `{1}`. Choose one, as with --column {1}={1}.",
                  shape_->content, rival);
    }
  }

  [[noreturn]] void refuse_fields() const {
    std::string keys;
    for (const auto& [key, value] : row_.items())
      keys +=
          fmt::format("{}`{}`{}", keys.empty() ? "" : ", ", key, is_blank(value) ? " (empty)" : "");
    RONDO_CHECK(!row_.contains("rejected"),
                "the row has {:.200}. Such pairs are for `train --loss dpo`.", keys);
    fail("the row has {:.200}. {}.", keys.empty() ? "no fields" : keys, kExpectedFields);
  }

  void pass_over(std::string_view field) {
    if (std::exchange(example_.is_passed_over, true)) return;
    example_.warnings.push_back(
        fmt::format("passed over, as `{:.60}` is {}", key_of(field), has(field) ? "0" : "empty"));
  }

  void check_other_fields() {
    FieldSet used;
    for (const auto& [field, given] : given_) {
      const bool is_mask = field.ends_with("_mask") || field.ends_with("_masks");
      if (shape_->uses(field) || is_mask || field.ends_with("weight")) used.insert(given.key);
      if (shape_->uses(field) || !has(field)) continue;
      RONDO_CHECK(field != "labels", "`labels` go with `input_ids`, not with `{}`. Remove them.",
                  shape_->content);
      if (is_mask) {
        const Json mask = decoded(field);
        RONDO_CHECK(std::all_of(mask.begin(), mask.end(),
                                [](const Json& m) { return m == 1 || m == true; }),
                    "`{}`: a mask goes with `input_ids`, not with `{}`. Remove it.", given.key,
                    shape_->content);
      } else if (field.ends_with("weight") && !read_switch(decoded(field), given.key)) {
        pass_over(field);
      }
    }
    for (const auto& [key, value] : row_.items()) {
      if (!used.contains(key) && !is_blank(value)) warn_of_unused(key);
    }
  }

  void warn_of_unused(std::string_view key) {
    example_.warnings.push_back(fmt::format("with the field `{:.60}`, which is not used", key));
  }

  std::vector<std::int32_t> read_ids(std::string_view field) const {
    const Json list = decoded(field);
    const std::string_view key = key_of(field);
    RONDO_CHECK(list.is_array() && !list.empty(),
                "`{}`: expected a list of one or more integers, found {:.60}", key, list.dump());
    const bool are_labels = field == "labels";
    std::vector<std::int32_t> ids;
    ids.reserve(list.size());
    for (const Json& item : list) {
      RONDO_CHECK(item.is_number_integer(), "`{}[{}]`: expected an integer, found {:.60}", key,
                  ids.size(), item.dump());
      const auto id = item.get<double>();  // which, unlike an integer type, cannot wrap round
      RONDO_CHECK(
          (id >= 0 && id < static_cast<double>(vocab_size_)) || (are_labels && id == kIgnoredLabel),
          "`{}[{}]`: {} is out of range: expected {}a token id from 0 to {}. Was the data "
          "tokenised for another model?",
          key, ids.size(), item.dump(), are_labels ? "-100 or " : "", vocab_size_ - 1);
      ids.push_back(static_cast<std::int32_t>(id));
    }
    return ids;
  }

  // All ones if the row has none.
  std::vector<bool> read_mask(std::string_view field) const {
    std::vector<bool> mask(example_.input_ids.size(), true);
    if (!has(field)) return mask;
    const Json list = decoded(field);
    RONDO_CHECK(list.is_array() && list.size() == mask.size(),
                "`{}`: expected a 0 or a 1 for each of the {} `input_ids`, found {:.60}",
                key_of(field), mask.size(), list.dump());
    for (std::size_t i = 0; i < mask.size(); ++i) mask[i] = read_switch(list[i], key_of(field));
    return mask;
  }

  void read_tokens() {
    std::vector<std::int32_t>& ids = example_.input_ids = read_ids("input_ids");
    std::vector<std::int32_t>& labels = example_.labels = has("labels") ? read_ids("labels") : ids;
    RONDO_CHECK(labels.size() == ids.size(),
                "`labels` has {} items and `input_ids` has {}: expected one label for each token, "
                "not shifted, with -100 for those to leave out",
                labels.size(), ids.size());
    for (const std::string_view field : kLabelMasks) {
      const std::vector<bool> mask = read_mask(field);
      for (std::size_t i = 0; i < labels.size(); ++i)
        labels[i] = mask[i] ? labels[i] : kIgnoredLabel;
    }
    const std::vector<bool> is_real = read_mask("attention_mask");
    const auto begin = std::find(is_real.begin(), is_real.end(), true);
    const auto end = std::find(begin, is_real.end(), false);
    RONDO_CHECK(
        begin != end && std::find(end, is_real.end(), true) == is_real.end(),
        "`attention_mask`: expected one run of ones, with zeros only for padding around it");
    for (std::vector<std::int32_t>* list : {&ids, &labels}) {
      list->resize(end - is_real.begin());
      list->erase(list->begin(), list->begin() + (begin - is_real.begin()));
    }
  }

  void set_conversation(const Json& messages, std::string_view key) {
    example_.kind = RowKind::conversation;
    Json tools = has("tools") ? decoded("tools") : Json();
    // ShareGPT files list bare functions, and templates expect each inside a tool.
    for (std::size_t i = 0;
         shape_->content == "conversations" && tools.is_array() && i < tools.size(); ++i) {
      if (tools[i].contains("name") && !tools[i].contains("type"))
        tools[i] = Json{{"type", "function"}, {"function", tools[i]}};
    }
    Conversation& conversation = example_.conversation = Conversation::parse(messages, tools, key);
    if (has("system") && conversation.messages[0].find("role")->string() != "system") {
      conversation.messages.insert(conversation.messages.begin(),
                                   jinja::from_json(message_of("system", text_of("system"))));
      conversation.is_trained.insert(conversation.is_trained.begin(), false);
    } else if (has("system") &&
               conversation.messages[0].find("content")->string() != text_of("system")) {
      warn_of_unused(key_of("system"));
    }
    if (!has("chat_template_kwargs")) return;
    example_.template_args = decoded("chat_template_kwargs");
    RONDO_CHECK(example_.template_args.is_object(),
                "`chat_template_kwargs`: expected an object, found {:.60}",
                example_.template_args.dump());
  }

  void read_completion() {
    if (!value_of("prompt").is_array() && !value_of("completion").is_array()) {
      example_.prompt = text_of("prompt");
      example_.text = text_of("completion");
      for (const std::string_view field : shape_->optional) {
        if (has(field)) warn_of_unused(key_of(field));
      }
      return;
    }
    Json messages = Json::array();
    std::size_t given = 0;
    for (const auto& [field, role] : {std::pair("prompt", "user"), {"completion", "assistant"}}) {
      given = messages.size();
      const Json part = value_of(field).is_array()
                            ? value_of(field)
                            : Json::array({message_of(role, text_of(field))});
      messages.insert(messages.end(), part.begin(), part.end());
    }
    set_conversation(messages, "prompt and completion");
    std::vector<bool>& is_trained = example_.conversation.is_trained;
    std::fill_n(is_trained.begin(), is_trained.size() - (messages.size() - given), false);
  }

  void read_exchange() {
    Json messages = Json::array();
    const Json history = decoded("history");
    for (const Json& pair : history) {
      RONDO_CHECK(pair.is_array() && pair.size() == 2 && pair[0].is_string() && pair[1].is_string(),
                  "`{}`: expected a list of [question, answer] pairs, found {:.60}",
                  key_of("history"), history.dump());
      messages.push_back(message_of("user", pair[0]));
      messages.push_back(message_of("assistant", pair[1]));
    }
    std::string question = text_of(shape_->question);
    for (const std::string_view field : {"input", "context"}) {
      if (field != shape_->question && has(field))
        question += (question.empty() ? "" : "\n\n") + text_of(field);
    }
    messages.push_back(message_of("user", question));
    messages.push_back(message_of("assistant", text_of(shape_->content)));
    set_conversation(messages, "messages");
  }

  const Json& row_;
  const Columns& columns_;
  std::int64_t vocab_size_;
  std::map<std::string_view, Given> given_;
  const RowShape* shape_ = nullptr;
  Example example_;
};

// Writes a row's own fractions and huge integers over their values, as their text.
class NumbersAsWritten final : public nlohmann::json_sax<Json> {
 public:
  explicit NumbersAsWritten(Json& row) : row_(row) {}

  bool number_float(double /*value*/, const std::string& text) override {
    if (depth_ == 1 && row_[key_].is_number_float()) row_[key_] = text;
    return true;
  }
  bool key(std::string& name) override {
    key_ = name;
    return true;
  }
  bool start_object(std::size_t /*size*/) override { return ++depth_ > 0; }
  bool start_array(std::size_t /*size*/) override { return ++depth_ > 0; }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return depth_-- > 0; }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(std::int64_t /*value*/) override { return true; }
  bool number_unsigned(std::uint64_t /*value*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool parse_error(std::size_t /*byte*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  Json& row_;
  std::string key_;
  int depth_ = 0;
};

}  // namespace

Json parse_row(std::string_view json) {
  Json row = parse_json(json, "the row");
  if (row.is_object() && std::any_of(row.begin(), row.end(), std::mem_fn(&Json::is_number_float))) {
    NumbersAsWritten numbers(row);
    Json::sax_parse(json, &numbers);
  }
  return row;
}

Example read_example(const Json& row, const Columns& columns, std::int64_t vocab_size) {
  return ExampleReader(row, columns, vocab_size).read();
}

}  // namespace rondo
