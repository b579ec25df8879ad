#include "rondo/models/text/conversation.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/models/text/jinja/from_json.h"

namespace rondo {
namespace {

// Given another role, most templates drop the message or invent a header for it.
constexpr std::string_view kRoles[] = {"system",    "developer", "user",
                                       "assistant", "tool",      "ipython"};

constexpr std::pair<std::string_view, std::string_view> kOtherRoles[] = {
    {"human", "user"},          {"gpt", "assistant"},
    {"chatgpt", "assistant"},   {"model", "assistant"},
    {"bot", "assistant"},       {"function_call", "assistant"},
    {"tool_call", "assistant"}, {"observation", "tool"},
    {"function", "tool"},       {"function_response", "tool"},
    {"tool_response", "tool"}};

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

// As a template for text and images would write them: one after the other.
void join_parts(Json& message, const std::string& field) {
  const Json parts = std::exchange(message["content"], "");
  const auto append = [&](const char* key, const Json& text) {
    const Json before = message.value(key, Json());
    message[key] = (before.is_string() ? before.get<std::string>() : "") + text.get<std::string>();
  };
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Json part = parts[i].is_object() ? without_nulls(parts[i]) : Json{{"text", parts[i]}};
    const Json type = part.value("type", Json("text"));
    const bool is_reasoning = type == "thinking" || type == "reasoning";
    const Json text =
        part.value("text", is_reasoning ? part.value(type.get<std::string>(), Json()) : Json());
    require(text.is_string() &&
                (is_reasoning || type == "text" || type == "input_text" || type == "output_text"),
            fmt::format("{}[{}]", field, i), R"(a part such as {"type": "text", "text": "..."})",
            parts[i]);
    append(is_reasoning ? "reasoning_content" : "content", text);
  }
}

void set_calls(Json& message, const Json& given, const std::string& field) {
  const Json calls = decoded(given, field);
  message["tool_calls"] = Json::array();
  for (const Json& call : calls.is_array() ? calls : Json::array({calls}))
    message["tool_calls"].push_back({{"type", "function"}, {"function", call}});
}

// With the keys and the roles that templates know.
Json in_usual_form(const Json& item, const std::string& field) {
  // Parquet may hold each message as its JSON text.
  const bool is_text = item.is_string() && item.get_ref<const std::string&>().starts_with('{');
  const Json given = is_text ? decoded(item, field) : item;
  const bool is_sharegpt = given.contains("from") && given.value("role", Json()).is_null();
  const char* role_key = is_sharegpt ? "from" : "role";
  require(given.contains(role_key), field, "an object with `role` and `content`", given);
  Json message = Json::object();
  for (const auto& [key, value] : given.items()) {
    if (is_sharegpt && (key == "role" || key == "content")) continue;
    message[key == role_key ? "role" : is_sharegpt && key == "value" ? "content" : key] = value;
  }

  std::string name = message["role"].is_string() ? message["role"].get<std::string>() : "";
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto* other =
      std::ranges::find(kOtherRoles, name, [](const auto& pair) { return pair.first; });
  require(other != std::end(kOtherRoles) || std::ranges::count(kRoles, name) > 0,
          field + '.' + role_key, R"("system", "user", "assistant" or "tool")", message["role"]);
  message["role"] = other != std::end(kOtherRoles) ? other->second : name;

  if (name.ends_with("_call")) {
    set_calls(message, Json(std::exchange(message["content"], "")), field + ".value");
  } else if (!is_blank(message.value("function_call", Json())) &&
             is_blank(message.value("tool_calls", Json()))) {
    set_calls(message, Json(message["function_call"]), field + ".function_call");
    message.erase("function_call");
  }
  if (message.contains("content") && message["content"].is_array())
    join_parts(message, field + ".content");
  return message;
}

bool is_trained(const Json& message, const std::string& field) {
  bool is_on = message["role"] == "assistant";
  for (const char* key : kLossSwitches) {
    if (!message.value(key, Json()).is_null())
      is_on &= read_switch(message[key], field + '.' + key);
  }
  return is_on;
}

jinja::Value parse_message(const Json& given, const std::string& field) {
  const Json& role = given["role"];
  Json message = without_nulls(given);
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

bool read_switch(const Json& value, std::string_view field) {
  const Json number = value.is_boolean() ? Json(value.get<bool>() ? 1 : 0) : value;
  require(number.is_number() && (number.get<double>() == 0 || number.get<double>() == 1), field,
          "0 or 1", value);
  return number == 1;
}

Conversation Conversation::parse(const Json& messages, const Json& tools, std::string_view field) {
  require(messages.is_array() && !messages.empty(), field,
          "a list of objects with `role` and `content`", messages);
  Conversation conversation{.tools = parse_tools(tools)};
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const std::string place = fmt::format("{}[{}]", field, i);
    const Json message = in_usual_form(messages[i], place);
    conversation.is_trained.push_back(rondo::is_trained(message, place));
    conversation.messages.push_back(parse_message(message, place));
  }
  return conversation;
}

Conversation Conversation::up_to_answer(std::size_t index) const {
  Conversation start{
      {messages.begin(), messages.begin() + index + 1}, tools, std::vector<bool>(index + 1)};
  start.is_trained.back() = true;
  return start;
}

}  // namespace rondo
