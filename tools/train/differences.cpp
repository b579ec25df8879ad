#include "rondo/tools/train/differences.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace rondo {
namespace {

constexpr std::size_t kMostShown = 8;

std::string shown(const Json& value) {
  const std::string text = value.is_null() ? "not set"
                           : value.is_string()
                               ? value.get<std::string>()
                               : value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return fmt::format("{:.100}", text);
}

void compare(const std::string& name, const Json& first, const Json& second,
             std::string_view phrase, Differences& found) {
  if (!first.is_object() || !second.is_object()) {
    if (first != second)
      found.push_back(fmt::format(fmt::runtime(phrase), name, shown(first), shown(second)));
    return;
  }
  std::set<std::string> keys;
  for (const Json* side : {&first, &second}) {
    for (const auto& [key, value] : side->items()) keys.insert(key);
  }
  for (const std::string& key : keys) {
    compare(name.empty() ? key : fmt::format("{} {}", name, key), first.value(key, Json()),
            second.value(key, Json()), phrase, found);
  }
}

}  // namespace

Differences differences(const Json& first, const Json& second, std::string_view phrase) {
  Differences found;
  compare("", first, second, phrase, found);
  return found;
}

std::string listed(Differences differences) {
  if (differences.size() > kMostShown) {
    differences.resize(kMostShown);
    differences.emplace_back("and more");
  }
  return fmt::format("{}", fmt::join(differences, "; "));
}

std::string flag_of(std::string_view key) {
  std::string flag = "--" + std::string(key);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

}  // namespace rondo
