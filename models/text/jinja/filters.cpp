// What may follow `|`.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/builtins.h"
#include "rondo/models/text/jinja/operators.h"
#include "rondo/models/text/jinja/print.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

using Type = Value::Type;

Value generator(Items items) { return Value::list(std::move(items), Type::generator); }

/// `arguments` without the first `count` positional ones.
Arguments after(const Arguments& arguments, std::size_t count) {
  return {{arguments.positional.begin() + count, arguments.positional.end()}, arguments.named};
}

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  text = strip(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// Follows a path such as "function.name". With no path, the item itself.
Value follow(Value item, const Value& path) {
  if (!path.is_set()) return item;
  if (!path.is_string()) return get_item(item, path);
  for (std::string_view rest = path.string();;) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    const auto index = parse_number<std::int64_t>(part);
    item = get_item(item, index ? Value(*index) : Value(part));
    if (part.size() == rest.size()) return item;
    rest.remove_prefix(part.size() + 1);
  }
}

Value sort_key(const Value& item, const Value& case_sensitive, const Value& path) {
  Value key = follow(item, path);
  if (key.is_string() && !case_sensitive.truthy()) return change_case(key.string(), Case::lower);
  return key;
}

/// An indentation, given as a number of spaces or as a string.
std::string indentation(const Value& width) {
  return (width.is_string() ? width : apply_operator("*", " ", width)).string();
}

// Text

Value string(const Value& value, const Arguments&) { return to_text(value); }

template <Case kCase>
Value with_case(const Value& value, const Arguments&) {
  return change_case(to_text(value), kCase);
}

Value trim(const Value& value, const Arguments& arguments) {
  const Value text = to_text(value);
  return find_method(text, "strip")(text, arguments);
}

Value replace(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"old", "new", "count"});
  return replace_text(to_text(value), to_text(given[0]), to_text(given[1]),
                      given[2].is_set() ? given[2].integer() : -1);
}

Value format(const Value& value, const Arguments& arguments) {
  return format_percent(to_text(value), arguments.positional);
}

Value indent(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"width", "first", "blank"});
  const std::string margin = given[0].is_set() ? indentation(given[0]) : "    ";
  const Value lines = find_method(Value(""), "splitlines")(value.string() + '\n', {});
  std::string text = given[1].truthy() ? margin : "";
  for (const Value& line : lines.items()) {
    if (&line != lines.items().data()) {
      text.append("\n").append(line.truthy() || given[2].truthy() ? margin : "");
    }
    check_size(text.append(line.string()).size());
  }
  return text;
}

/// transformers' own filter, which is `json.dumps`: Jinja's would sort keys and escape HTML.
Value tojson(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style;
  style.ensure_ascii = given[0].truthy();
  style.sort_keys = given[3].truthy();
  if (given[1].is_set()) {
    style.indent = indentation(given[1]);
    style.item_separator.pop_back();
  }
  if (given[2].is_set()) {
    RONDO_CHECK(given[2].items().size() == 2, "tojson takes two separators");
    style.item_separator = given[2].items()[0].string();
    style.key_separator = given[2].items()[1].string();
  }
  return to_json(value, style);
}

// Numbers

std::optional<double> real_of(const Value& value) {
  if (value.require_defined().is_number()) return value.real();
  return value.is_string() ? parse_number<double>(value.string()) : std::nullopt;
}

Value to_real(const Value& value, const Arguments& arguments) {
  const Value otherwise = arguments.bind({"default"})[0];
  if (const auto number = real_of(value)) return *number;
  return otherwise.is_defined() ? otherwise : Value(0.0);
}

Value to_integer(const Value& value, const Arguments& arguments) {
  const Value otherwise = arguments.bind({"default"})[0];
  if (value.is_integer()) return value.integer();
  if (value.is_string()) {
    if (const auto number = parse_number<std::int64_t>(value.string())) return *number;
  }
  if (const auto number = real_of(value); number && std::isfinite(*number)) {
    RONDO_CHECK(std::abs(*number) < 0x1p63, "{} does not fit in 64 bits", *number);
    return static_cast<std::int64_t>(*number);
  }
  return otherwise.is_defined() ? otherwise : Value::count(0);
}

Value absolute(const Value& value, const Arguments&) {
  return apply_operator("*", value, std::int64_t{value.real() < 0 ? -1 : 1});
}

Value sum(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"attribute", "start"});
  Value total = given[1].is_set() ? given[1] : Value::count(0);
  RONDO_CHECK(total.is_number(), "sum is supported for numbers only");
  for (const Value& item : value.iterate()) {
    total = apply_operator("+", total, follow(item, given[0]));
  }
  return total;
}

// Collections

Value default_value(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"default_value", "boolean"});
  if (given[1].truthy() ? value.truthy() : value.is_defined()) return value;
  return given[0].is_defined() ? given[0] : Value("");
}

Value length(const Value& value, const Arguments&) {
  if (!value.is_defined()) return Value::count(0);
  if (value.is_string()) return Value::count(count_characters(value.string()));
  if (value.is_dict()) return Value::count(value.entries().size());
  RONDO_CHECK(value.has_items() && value.type() != Type::generator,
              "object of type '{}' has no len()", value.type_name());
  return Value::count(value.items().size());
}

Value list(const Value& value, const Arguments&) { return Value::list(value.iterate()); }

template <std::int64_t kIndex>
Value item_at(const Value& value, const Arguments&) {
  return get_item(value.is_string() ? value : Value::list(value.iterate()), kIndex);
}

Value items(const Value& value, const Arguments&) {
  if (!value.is_defined()) return generator({});
  RONDO_CHECK(value.is_dict(), "Can only get item pairs from a mapping.");
  return generator(find_method(value, "items")(value, {}).items());
}

Value join(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"d", "attribute"});
  const std::string separator = to_text(given[0]);
  std::string text;
  std::string_view between;
  for (const Value& item : value.iterate()) {
    text.append(std::exchange(between, separator)).append(to_text(follow(item, given[1])));
    check_size(text.size());
  }
  return text;
}

Value reverse(const Value& value, const Arguments&) {
  if (value.is_string()) return get_slice(value, Value::none(), Value::none(), std::int64_t{-1});
  const Items all = value.iterate();
  return generator({all.rbegin(), all.rend()});
}

Value sort(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"reverse", "case_sensitive", "attribute"});
  // A multimap keeps equal keys in the order in which they came.
  const bool reversed = given[0].truthy();
  const auto before = [&](const Value& a, const Value& b) {
    return reversed ? less(b, a) : less(a, b);
  };
  std::multimap<Value, Value, decltype(before)> sorted(before);
  for (const Value& item : value.iterate()) {
    sorted.emplace(sort_key(item, given[1], given[2]), item);
  }
  Items result;
  for (const auto& entry : sorted) result.push_back(entry.second);
  return Value::list(std::move(result));
}

Value dictsort(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"case_sensitive", "by", "reverse"});
  const Value position = Value::count(given[1] == Value("value") ? 1 : 0);
  return sort(items(value.require_defined(), {}), {{given[2], given[0], position}});
}

Value unique(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"case_sensitive", "attribute"});
  std::set<std::pair<bool, std::string>> seen;
  Items result;
  for (const Value& item : value.iterate()) {
    const Value key = sort_key(item, given[0], given[1]);
    if (seen.emplace(key.is_string(), to_text(key)).second) result.push_back(item);
  }
  return generator(std::move(result));
}

template <bool kLargest>
Value extreme(const Value& value, const Arguments& arguments) {
  const Items given = arguments.bind({"case_sensitive", "attribute"});
  return get_item(sort(value, {{kLargest, given[0], given[1]}}), Value::count(0));
}

Value map(const Value& value, const Arguments& arguments) {
  Items result = value.truthy() ? value.iterate() : Items();
  if (arguments.positional.empty()) {
    const Items given = arguments.bind({"attribute", "default"});
    for (Value& item : result) {
      item = follow(item, given[0].require_defined());
      if (!item.is_defined() && given[1].is_set()) item = given[1];
    }
  } else {
    const Builtin filter = find_filter(arguments.positional[0].string());
    const Arguments rest = after(arguments, 1);
    std::size_t bytes = 0;
    for (Value& item : result) {
      item = filter(item, rest);
      check_size(bytes += item.bytes() + rest.bytes());
    }
  }
  return generator(std::move(result));
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& value, const Arguments& arguments) {
  const Items& given = arguments.positional;
  const std::size_t name = kByAttribute ? 1 : 0;
  RONDO_CHECK(given.size() >= name, "Missing parameter for attribute name");
  const Builtin test = given.size() > name ? find_test(given[name].string()) : nullptr;
  const Arguments rest = after(arguments, std::min(given.size(), name + 1));
  Items result;
  std::size_t bytes = 0;
  for (const Value& item : value.truthy() ? value.iterate() : Items()) {
    check_size(bytes += rest.bytes());
    const Value subject = kByAttribute ? follow(item, given[0]) : item;
    if ((test != nullptr ? test(subject, rest) : subject).truthy() == kKeep) result.push_back(item);
  }
  return generator(std::move(result));
}

}  // namespace

Builtin find_filter(std::string_view name) {
  static const std::map<std::string_view, Builtin> kFilters = {
      {"abs", absolute},
      {"capitalize", with_case<Case::capitalized>},
      {"count", length},
      {"d", default_value},
      {"default", default_value},
      {"dictsort", dictsort},
      {"first", item_at<0>},
      {"float", to_real},
      {"format", format},
      {"indent", indent},
      {"int", to_integer},
      {"items", items},
      {"join", join},
      {"last", item_at<-1>},
      {"length", length},
      {"list", list},
      {"lower", with_case<Case::lower>},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"replace", replace},
      {"reverse", reverse},
      {"safe", string},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"string", string},
      {"sum", sum},
      {"title", with_case<Case::words>},
      {"tojson", tojson},
      {"trim", trim},
      {"unique", unique},
      {"upper", with_case<Case::upper>},
  };
  const auto found = kFilters.find(name);
  RONDO_CHECK(found != kFilters.end(), "the filter '{}' is not supported", name);
  return found->second;
}

}  // namespace rondo::jinja
