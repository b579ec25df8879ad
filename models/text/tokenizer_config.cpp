#include "rondo/models/text/tokenizer_config.h"

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

/// A broken link counts, so that reading it reports the fault.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_if_present(const fs::path& path) {
  return is_present(path) ? read_json_object(path) : Json::object();
}

bool has_string(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string();
}

void read_special_tokens(const Json& settings, const fs::path& path, TokenizerConfig& config) {
  for (const auto& [name, token] : settings.items()) {
    // A boolean is a switch, such as add_bos_token.
    if (!name.ends_with("_token") || token.is_null() || token.is_boolean()) continue;
    RONDO_CHECK(token.is_string() || has_string(token, "content"),
                "{}: `{}` must be a string, or an object with a string as `content`", path.string(),
                name);
    config.special_tokens[name] = (token.is_string() ? token : token["content"]).get<std::string>();
  }
}

void read_templates(const Json& templates, const fs::path& path, TokenizerConfig& config) {
  const std::string origin = path.string() + ": chat_template";
  if (templates.is_string()) {
    config.chat_templates["default"] = {templates.get<std::string>(), origin};
    return;
  }
  for (const Json& entry : templates) {
    RONDO_CHECK(has_string(entry, "name") && has_string(entry, "template"),
                "{} must be a string, or a list of objects with `name` and `template`", origin);
    const auto name = entry["name"].get<std::string>();
    config.chat_templates[name] = {entry["template"].get<std::string>(),
                                   fmt::format("{} '{}'", origin, name)};
  }
}

}  // namespace

TokenizerConfig TokenizerConfig::load(const fs::path& folder) {
  TokenizerConfig config{.folder = folder};
  const fs::path settings_path = folder / "tokenizer_config.json";
  const Json settings = read_if_present(settings_path);
  read_special_tokens(settings, settings_path, config);
  if (!settings.contains("added_tokens_decoder")) {  // the older layout, where this file wins
    const fs::path map_path = folder / "special_tokens_map.json";
    read_special_tokens(read_if_present(map_path), map_path, config);
  }

  for (const auto& [name, file] :
       {std::pair("default", "chat_template.jinja"),
        std::pair("tool_use", "additional_chat_templates/tool_use.jinja")}) {
    const fs::path path = folder / file;
    if (is_present(path)) config.chat_templates[name] = {read_file(path), path.string()};
  }
  if (config.chat_templates.empty() && settings.contains("chat_template")) {
    read_templates(settings["chat_template"], settings_path, config);
  }
  return config;
}

const TokenizerConfig::TemplateSource& TokenizerConfig::chat_template(bool with_tools) const {
  RONDO_CHECK(!chat_templates.empty(),
              "conversations need a chat template, and {} has none in chat_template.jinja or "
              "tokenizer_config.json. Give one with --chat-template, use the model's "
              "instruction-tuned version, or train on `text` or on `prompt` and `completion`.",
              folder.string());
  const bool tool_use = with_tools && chat_templates.contains("tool_use");
  const auto found = chat_templates.find(tool_use ? "tool_use" : "default");
  RONDO_CHECK(
      found != chat_templates.end(),
      "{}: no chat template is named 'default'. Save the one to use as chat_template.jinja.",
      folder.string());
  return found->second;
}

}  // namespace rondo
