#include "rondo/models/settings.h"

#include "rondo/core/check.h"

namespace rondo {

const Json* Settings::find(std::string_view key) const {
  const auto entry = object_.find(std::string(key));
  return entry == object_.end() || entry->is_null() ? nullptr : &*entry;
}

void Settings::refuse(std::string_view key, std::string_view problem) const {
  const Json* value = find(key);
  fail("{}{} is {}: {}", origin_, key,
       value != nullptr ? value->dump(-1, ' ', true).substr(0, 120) : "missing", problem);
}

Settings Settings::section(std::string_view key) const {
  static const Json kEmpty = Json::object();
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "expected an object");
  return {value != nullptr ? *value : kEmpty, fmt::format("{}{}.", origin_, key)};
}

std::int64_t Settings::count(std::string_view key, std::optional<std::int64_t> fallback) const {
  constexpr std::uint64_t kMost = 1 << 30;
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number_unsigned() || *value == 0 ||
      value->get<std::uint64_t>() > kMost) {
    refuse(key, fmt::format("expected a whole number from 1 to {}", kMost));
  }
  return value->get<std::int64_t>();
}

double Settings::number(std::string_view key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number() || value->get<double>() < 0) {
    refuse(key, "expected a number that is not negative");
  }
  return value->get<double>();
}

double Settings::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value == 0) refuse(key, "expected a number above 0");
  return value;
}

bool Settings::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_boolean()) refuse(key, "expected true or false");
  return value != nullptr ? value->get<bool>() : fallback;
}

std::string Settings::text(std::string_view key, std::optional<std::string> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return std::move(*fallback);
  if (value == nullptr || !value->is_string()) refuse(key, "expected a string");
  return value->get<std::string>();
}

}  // namespace rondo
