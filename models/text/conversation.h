#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string_view>
#include <vector>

#include "rondo/models/text/jinja/value.h"

namespace rondo {

/// A conversation in the form that chat templates expect.
struct Conversation {
  /// Checks a row's `messages` and `tools` (null if it has none); an InputError names the field.
  /// Tools and arguments that are given as JSON text are parsed, and null fields are left out.
  /// ShareGPT's keys and roles, and content in parts, become the usual form.
  static Conversation parse(const nlohmann::ordered_json& messages,
                            const nlohmann::ordered_json& tools,
                            std::string_view field = "messages");

  /// The messages through that one, which alone is trained on.
  Conversation up_to_answer(std::size_t index) const;

  /// Each is a dict with strings as `role` and `content`. Beside `tool_calls`, which is never
  /// empty, `content` may be none.
  jinja::Items messages;
  /// A list of dicts that is not empty, or none.
  jinja::Value tools = jinja::Value::none();
  /// For each message, whether it is an answer to learn.
  std::vector<bool> is_trained = {};
};

/// A weight or a mask's element: 0, 1, false or true. An InputError names `field`.
bool read_switch(const nlohmann::ordered_json& value, std::string_view field);

}  // namespace rondo
