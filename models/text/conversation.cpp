#include "rondo/models/text/conversation.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/models/text/jinja/from_json.h"

namespace rondo {
namespace {

// Given another role, most templates drop the message or invent a header for it.
constexpr std::string_view kRoles[] = {"system",    "developer", "user",
                                       "assistant", "tool",      "ipython"};

// With these, other trainers leave a message out of the loss.
constexpr const char* kLossSwitches[] = {"weight", "loss_weight", "loss", "train", "training"};

void require(bool condition, std::string_view field, std::string_view expected, const Json& found) {
  RONDO_CHECK(condition, "`{}`: expected {}, found {:.60}", field, expected, found.dump());
}

bool is_blank(const Json& value) {
  return value.is_null() || (value.is_string() && value.get_ref<const std::string&>().empty());
}

Json decoded(const Json& value, std::string_view field) {
  if (!value.is_string()) return value;
  return parse_json(value.get_ref<const std::string&>(), fmt::format("`{}`", field));
}

Json without_nulls(const Json& object) {
  Json result = Json::object();
  for (const auto& [key, value] : object.items()) {
    if (!value.is_null()) result[key] = value;
  }
  return result;
}

void parse_tool_calls(Json& calls, const std::string& field) {
  calls = decoded(calls, field);
  require(calls.is_array(), field, "a list of calls", calls);
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const bool wrapped = calls[i].contains("function");
    Json& function = wrapped ? calls[i]["function"] : calls[i];
    const std::string place = fmt::format("{}[{}]{}", field, i, wrapped ? ".function" : "");
    require(function.contains("name") && function["name"].is_string(), place,
            "an object with `name` and `arguments`", function);
    Json& arguments = function["arguments"];
    arguments = is_blank(arguments) ? Json::object() : decoded(arguments, place + ".arguments");
    require(arguments.is_object(), place + ".arguments", "an object, or its JSON text", arguments);
  }
}

jinja::Value parse_message(const Json& given, const std::string& field) {
  require(given.contains("role"), field, "an object with `role` and `content`", given);
  const Json& role = given["role"];
  require(role.is_string() && std::find(std::begin(kRoles), std::end(kRoles),
                                        role.get<std::string>()) != std::end(kRoles),
          field + ".role", R"("system", "user", "assistant" or "tool")", role);

  Json message = without_nulls(given);
  for (const char* key : kLossSwitches) {
    RONDO_CHECK(!message.contains(key) || message[key] == 1 || message[key] == true,
                "`{}.{}`: weighting or masking single messages is not supported. Remove the field, "
                "and choose the labels with --train-on or give `input_ids` and `labels`.",
                field, key);
  }
  if (message.contains("tool_calls")) {
    parse_tool_calls(message["tool_calls"], field + ".tool_calls");
    // Some templates ask only whether the key is there.
    if (message["tool_calls"].empty()) message.erase("tool_calls");
  }
  if (message.contains("tool_calls")) {
    require(role == "assistant", field + ".role", R"("assistant" with `tool_calls`)", role);
    if (!message.contains("content")) {
      message["content"] = given.value("content", Json(""));
      return jinja::from_json(message);
    }
  }
  require(given.contains("content"), field, "an object with `role` and `content`", given);
  require(message["content"].is_string(), field + ".content", "a string", message["content"]);
  return jinja::from_json(message);
}

jinja::Value parse_tools(const Json& given) {
  if (is_blank(given)) return jinja::Value::none();
  Json tools = decoded(given, "tools");
  require(tools.is_array(), "tools", "a list of objects, or its JSON text", tools);
  for (std::size_t i = 0; i < tools.size(); ++i) {
    const std::string field = fmt::format("tools[{}]", i);
    tools[i] = decoded(tools[i], field);
    require(tools[i].is_object(), field, "an object", tools[i]);
  }
  return tools.empty() ? jinja::Value::none() : jinja::from_json(tools);
}

}  // namespace

Conversation Conversation::parse(const Json& messages, const Json& tools) {
  require(messages.is_array() && !messages.empty(), "messages",
          "a list of objects with `role` and `content`", messages);
  Conversation conversation{.tools = parse_tools(tools)};
  for (std::size_t i = 0; i < messages.size(); ++i) {
    conversation.messages.push_back(parse_message(messages[i], fmt::format("messages[{}]", i)));
  }
  return conversation;
}

}  // namespace rondo
