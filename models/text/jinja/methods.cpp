// Python's methods. Those that change a list or dict are absent, as in transformers' sandbox.

#include <algorithm>
#include <map>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/builtins.h"
#include "rondo/models/text/jinja/print.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

template <Side kSide>
Value strip_method(const Value& text, const Arguments& arguments) {
  const Value characters = arguments.bind({"chars"})[0];
  return strip(text.string(), kSide, characters.is_set() ? &characters.string() : nullptr);
}

template <Case kCase>
Value case_method(const Value& text, const Arguments&) {
  return change_case(text.string(), kCase);
}

template <Side kSide>
bool has_affix(std::string_view text, std::string_view affix) {
  return kSide == Side::left ? text.starts_with(affix) : text.ends_with(affix);
}

template <Side kSide>
Value affix_method(const Value& text, const Arguments& arguments) {
  const Value affix = arguments.bind({"affix"})[0];
  for (const Value& choice : affix.type() == Value::Type::tuple ? affix.items() : Items{affix}) {
    if (has_affix<kSide>(text.string(), choice.string())) return true;
  }
  return false;
}

template <Side kSide>
Value remove_affix(const Value& text, const Arguments& arguments) {
  const std::string affix = arguments.bind({"affix"})[0].string();
  if (!has_affix<kSide>(text.string(), affix)) return text;
  return text.string().substr(kSide == Side::left ? affix.size() : 0,
                              text.string().size() - affix.size());
}

template <Side kFrom>
std::size_t find_from(std::string_view text, std::string_view part) {
  return kFrom == Side::left ? find_text(text, part) : text.rfind(part);
}

/// The white space that is nearest to one side; empty if there is none.
template <Side kFrom>
std::string_view find_space(std::string_view text) {
  while (!text.empty()) {
    const std::string_view character = kFrom == Side::left ? take_front(text) : take_back(text);
    if (is_space(character)) return character;
  }
  return {};
}

template <Side kFrom>
Value split(const Value& text, const Arguments& arguments) {
  const Items given = arguments.bind({"sep", "maxsplit"});
  const bool on_space = !given[0].is_set();
  RONDO_CHECK(on_space || !given[0].string().empty(), "empty separator");
  const std::int64_t limit = given[1].is_set() ? given[1].integer() : -1;
  Items parts;
  std::string_view rest = text.string();
  while (true) {
    if (on_space) rest = strip(rest, kFrom);
    if (std::ssize(parts) == limit) break;
    const std::string_view separator = on_space ? find_space<kFrom>(rest) : given[0].string();
    if (separator.empty()) break;
    const std::size_t at =
        on_space ? separator.data() - rest.data() : find_from<kFrom>(rest, separator);
    if (at == kNowhere) break;
    const std::string_view before = rest.substr(0, at);
    const std::string_view after = rest.substr(at + separator.size());
    check_size(parts.size() * kValueBytes);
    parts.emplace_back(kFrom == Side::left ? before : after);
    rest = kFrom == Side::left ? after : before;
  }
  if (!on_space || !rest.empty()) parts.emplace_back(rest);
  if (kFrom == Side::right) std::reverse(parts.begin(), parts.end());
  return Value::list(std::move(parts));
}

Value split_lines(const Value& text, const Arguments& arguments) {
  const bool keep_ends = arguments.bind({"keepends"})[0].truthy();
  Items lines;
  for (std::string_view rest = text.string(); !rest.empty();) {
    const char* begin = rest.data();
    const char* end = begin;
    while (!rest.empty()) {
      if (rest.starts_with("\r\n")) rest.remove_prefix(1);
      if (is_line_break(take_front(rest))) break;
      end = rest.data();
    }
    check_size(lines.size() * kValueBytes);
    lines.emplace_back(std::string_view(begin, keep_ends ? rest.data() : end));
  }
  return Value::list(std::move(lines));
}

template <Side kFrom>
Value find(const Value& text, const Arguments& arguments) {
  const std::string_view whole = text.string();
  const std::size_t at = find_from<kFrom>(whole, arguments.bind({"sub"})[0].string());
  return at == kNowhere ? Value(std::int64_t{-1})
                        : Value::count(count_characters(whole.substr(0, at)));
}

Value count_text(const Value& text, const Arguments& arguments) {
  const std::string part = arguments.bind({"sub"})[0].string();
  if (part.empty()) return Value::count(count_characters(text.string()) + 1);
  const std::size_t left = replace_text(text.string(), part, "", -1).size();
  return Value::count((text.string().size() - left) / part.size());
}

Value replace(const Value& text, const Arguments& arguments) {
  const Items given = arguments.bind({"old", "new", "count"});
  return replace_text(text.string(), given[0].string(), given[1].string(),
                      given[2].is_set() ? given[2].integer() : -1);
}

Value join(const Value& separator, const Arguments& arguments) {
  std::string text;
  std::string_view between;
  for (const Value& item : arguments.bind({"iterable"})[0].iterate()) {
    text.append(std::exchange(between, separator.string())).append(item.string());
    check_size(text.size());
  }
  return text;
}

Value format(const Value& text, const Arguments& arguments) {
  return format_braces(text.string(), arguments);
}

Value is_all_space(const Value& text, const Arguments&) {
  return text.truthy() && strip(text.string()).empty();
}

Value get(const Value& dict, const Arguments& arguments) {
  const Items given = arguments.bind({"key", "default"});
  if (const Value* found = dict.find(given[0])) return *found;
  return arguments.positional.size() > 1 ? given[1] : Value::none();
}

Value keys(const Value& dict, const Arguments&) { return Value::list(dict.iterate()); }

Value values(const Value& dict, const Arguments&) {
  Items result;
  for (const auto& entry : dict.entries()) result.push_back(entry.second);
  return Value::list(std::move(result));
}

Value items(const Value& dict, const Arguments&) {
  Items result;
  for (const auto& [key, value] : dict.entries()) result.push_back(Value::tuple({key, value}));
  return Value::list(std::move(result));
}

Value count_items(const Value& list, const Arguments& arguments) {
  return Value::count(
      std::count(list.items().begin(), list.items().end(), arguments.bind({"value"})[0]));
}

Value index_of(const Value& list, const Arguments& arguments) {
  const Items& all = list.items();
  const auto found = std::find(all.begin(), all.end(), arguments.bind({"value"})[0]);
  RONDO_CHECK(found != all.end(), "index(): the value is not in the list");
  return Value::count(found - all.begin());
}

}  // namespace

Builtin find_method(const Value& subject, std::string_view name) {
  using Table = std::map<std::string_view, Builtin>;
  static const Table kStringMethods = {
      {"capitalize", case_method<Case::capitalized>},
      {"count", count_text},
      {"endswith", affix_method<Side::right>},
      {"find", find<Side::left>},
      {"format", format},
      {"isspace", is_all_space},
      {"join", join},
      {"lower", case_method<Case::lower>},
      {"lstrip", strip_method<Side::left>},
      {"removeprefix", remove_affix<Side::left>},
      {"removesuffix", remove_affix<Side::right>},
      {"replace", replace},
      {"rfind", find<Side::right>},
      {"rsplit", split<Side::right>},
      {"rstrip", strip_method<Side::right>},
      {"split", split<Side::left>},
      {"splitlines", split_lines},
      {"startswith", affix_method<Side::left>},
      {"strip", strip_method<Side::both>},
      {"title", case_method<Case::title>},
      {"upper", case_method<Case::upper>},
  };
  static const Table kDictMethods = {
      {"get", get}, {"items", items}, {"keys", keys}, {"values", values}};
  static const Table kListMethods = {{"count", count_items}, {"index", index_of}};

  const Table* table = subject.is_string()   ? &kStringMethods
                       : subject.is_dict()   ? &kDictMethods
                       : subject.has_items() ? &kListMethods
                                             : nullptr;
  if (table == nullptr) return nullptr;
  const auto found = table->find(name);
  return found != table->end() ? found->second : nullptr;
}

}  // namespace rondo::jinja
