#include "rondo/tools/data/prompts.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/tools/data/row_encoder.h"
#include "rondo/tools/data/row_reader.h"
#include "rondo/tools/train/say.h"

namespace rondo {
namespace {

constexpr const char* kStandIn = "?";

// The row as one to train on, whose answer is a stand-in.
void complete_row(Json& row, const Columns& columns, const PromptStyle& style) {
  if (!row.is_object()) return;
  std::map<std::string_view, std::string> keys;
  FieldSet fields;
  for (const auto& [key, value] : row.items()) {
    const std::string_view field = columns.meaning_of(key).field;
    if (field.empty() || (keys.contains(field) && value.is_null())) continue;
    keys[field] = key;
    if (!value.is_null()) fields.insert(field);
  }
  const std::vector<const RowShape*> shapes = columns.shapes_of(fields);
  if (shapes.empty()) return;
  const RowShape& shape = *shapes.front();
  const auto at = [&](std::string_view field) -> Json& {
    return row[keys.try_emplace(field, field).first->second];
  };
  const auto as_message = [](const Json& text) {
    return Json::array({{{"role", "user"}, {"content", text}}});
  };

  const bool is_chat = style.chat || !style.system.empty();
  if (!shape.question.empty()) at(shape.content) = kStandIn;
  if (is_chat && shape.kind == RowKind::completion && at("prompt").is_string() &&
      at("prompt") != "")
    at("prompt") = as_message(at("prompt"));
  if (is_chat && shape.kind == RowKind::document && at("text") != "") {
    const Json messages = as_message(std::exchange(at("text"), nullptr));
    at("messages") = messages;
  }
  if (!style.system.empty() && !fields.contains("system")) at("system") = style.system;
}

}  // namespace

std::vector<Prompt> read_prompts(const DataSource& source, const DataOptions& options,
                                 const PromptStyle& style, const Log& log) {
  const Columns columns(options.read.columns, /*needs_answers=*/false);
  const RowEncoder encoder(options, columns);
  std::vector<Prompt> prompts;
  std::int64_t rows = 0;
  const auto add = [&](const RawRow& row, const std::string& origin) {
    if (options.on_progress) options.on_progress();
    try {
      RONDO_CHECK(row.problem.empty(), "{}: {}", origin, row.problem);
      prompts.push_back(encoder.encode_prompt(
          row.json, origin, [&](Json& parsed) { complete_row(parsed, columns, style); }));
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
  return prompts;
}

}  // namespace rondo
