#include "rondo/tools/data/prompts.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/tools/data/row_encoder.h"
#include "rondo/tools/data/row_reader.h"

namespace rondo {
namespace {

constexpr const char* kStandIn = "?";

// Makes a row one to train on, whose answer is a stand-in.
class Completer {
 public:
  Completer(Json& row, const Columns& columns) : row_(row), columns_(columns) {
    for (const auto& [key, value] : row.items()) {
      const Columns::Meaning meaning = columns.meaning_of(key);
      if (meaning.field.empty() || (has(meaning.field) && meaning.rank != meaning.renamed))
        continue;
      keys_[meaning.field] = key;
      wants_text_ |= meaning.field == "text" && meaning.rank == meaning.renamed;
    }
  }

  // Returns a warning, if it has one.
  std::string complete(const PromptStyle& style) {
    const RowShape& shape = choose_shape();
    const bool is_chat = style.chat || !style.system.empty();
    RONDO_CHECK(!is_chat || shape.kind != RowKind::ids,
                "`input_ids` are used as they are, so they do not go with --chat or --system");
    if (!shape.question.empty()) at(shape.content) = kStandIn;
    if (is_chat && shape.kind == RowKind::completion && !at("prompt").is_array())
      at("prompt") = as_message(at("prompt"));
    if (is_chat && shape.kind == RowKind::document) {
      const Json messages = as_message(std::exchange(at("text"), nullptr));
      at("messages") = messages;
    }
    if (!style.system.empty() && !has("system")) at("system") = style.system;
    if (shape.question.empty() || !has("text")) return {};
    at("text") = nullptr;
    return "with the field `text`, which is not used, as it may hold the answer";
  }

 private:
  static Json as_message(const Json& text) {
    return Json::array(
        {{{"role", "user"}, {"content", text.is_number() ? Json(text.dump()) : text}}});
  }
  Json& at(std::string_view field) { return row_[keys_.try_emplace(field, field).first->second]; }
  bool has(std::string_view field) const {
    const auto key = keys_.find(field);
    return key != keys_.end() && !is_blank(row_[key->second]);
  }

  // By the columns that are named, so that an empty answer changes nothing.
  const RowShape& choose_shape() const {
    FieldSet named;
    for (const auto& entry : keys_) named.insert(entry.first);
    std::vector<const RowShape*> shapes = columns_.shapes_of(named);
    std::erase_if(shapes, [&](const RowShape* shape) {
      return !has(shape->question.empty() ? shape->content : shape->question);
    });
    RONDO_CHECK(!shapes.empty(),
                "the row has no prompt. Expected `prompt`, `question`, `instruction`, `messages`, "
                "`text` or `input_ids`. Name another with --column prompt=NAME.");
    const bool is_asked = !named.contains("completion") &&
                          (has("input") || has("context") || has("system") || has("history"));
    return **std::ranges::min_element(shapes, {}, [&](const RowShape* shape) {
      if (shape->kind == RowKind::document) return wants_text_ ? -1 : 2;
      return shape->kind == RowKind::completion && is_asked ? 1 : 0;
    });
  }

  Json& row_;
  const Columns& columns_;
  std::map<std::string_view, std::string> keys_;
  bool wants_text_ = false;
};

}  // namespace

std::vector<Prompt> read_prompts(const DataSource& source, const DataOptions& options,
                                 const PromptStyle& style, const Log& log) {
  const Columns columns(options.read.columns, RowUse::prompts);
  const RowEncoder encoder(options, columns);
  std::vector<Prompt> prompts;
  std::int64_t rows = 0;
  std::map<std::string, std::int64_t> warnings;
  const auto complete = [&](Json& row) {
    if (row.is_object()) ++warnings[Completer(row, columns).complete(style)];
  };
  const auto add = [&](const RawRow& row, const std::string& origin) {
    if (options.on_progress) options.on_progress();
    try {
      RONDO_CHECK(row.problem.empty(), "{}: {}", origin, row.problem);
      prompts.push_back(encoder.encode_prompt(row.json, origin, complete));
      for (const std::string& warning : std::exchange(prompts.back().warnings, {}))
        ++warnings[warning];
      prompts.back().index = rows;
    } catch (const UnusableModel&) {
      throw;
    } catch (const InputError& error) {
      if (!options.read.skip_bad_rows) throw;
      say(log.warning, "skipped {}", error.what());
    }
    ++rows;
  };

  for (const std::string& json : source.rows.json()) {
    add({0, json},
        source.flag == "--data" ? fmt::format("{}, row {}", source.name(), rows + 1) : source.flag);
  }
  std::vector<WeightedData> paths = source.more;
  if (!source.file.empty()) paths.insert(paths.begin(), {source.file});
  for (const WeightedData& data : paths) {
    for (const std::filesystem::path& file : find_data_files(data.path, source.split, log)) {
      const std::unique_ptr<RowReader> reader = open_rows(file, options.read, columns);
      while (const std::optional<RawRow> row = reader->next())
        add(*row, fmt::format("{}, {} {}", file.string(), reader->unit(), row->number));
      for (const std::string& warning : reader->warnings) say(log.warning, "{}", warning);
    }
  }
  RONDO_CHECK(!prompts.empty(), "{} has no prompt. Give a file with rows.", source.name());
  warnings.erase("");
  for (const auto& [warning, count] : warnings)
    say(log.warning, "{} {}", count_of(count, "prompt"), warning);
  return prompts;
}

}  // namespace rondo
