#include "rondo/models/text/jinja/from_json.h"

#include "rondo/core/check.h"
#include "rondo/core/json.h"

namespace rondo::jinja {

Value from_json(const Json& json) {
  if (json.is_object()) {
    Entries entries;
    for (const auto& [key, item] : json.items()) entries.emplace_back(key, from_json(item));
    return Value(std::move(entries));
  }
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(from_json(item));
    return Value::list(std::move(items));
  }
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_null()) return Value::none();
  RONDO_CHECK(!json.is_number_unsigned() || json.get<std::uint64_t>() <= INT64_MAX,
              "the integer {} is too large for a chat template. Write it as a string.",
              json.get<std::uint64_t>());
  return json.get<std::int64_t>();
}

}  // namespace rondo::jinja
