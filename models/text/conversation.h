#pragma once

#include <nlohmann/json_fwd.hpp>

#include "rondo/models/text/jinja/value.h"

namespace rondo {

/// A conversation in the form that chat templates expect.
struct Conversation {
  /// Checks a row's `messages` and `tools` (null if it has none); an InputError names the field.
  /// Tools and arguments that are given as JSON text are parsed, and null fields are left out.
  static Conversation parse(const nlohmann::ordered_json& messages,
                            const nlohmann::ordered_json& tools);

  /// Each is a dict with strings as `role` and `content`. Beside `tool_calls`, which is never
  /// empty, `content` may be none.
  jinja::Items messages;
  /// A list of dicts that is not empty, or none.
  jinja::Value tools = jinja::Value::none();
};

}  // namespace rondo
