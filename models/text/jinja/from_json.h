#pragma once

#include <nlohmann/json_fwd.hpp>

#include "rondo/models/text/jinja/value.h"

namespace rondo::jinja {

/// What Python's `json.loads` would give a template.
Value from_json(const nlohmann::ordered_json& json);

}  // namespace rondo::jinja
