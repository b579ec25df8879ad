#include "rondo/models/text/jinja/print.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/operators.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

using Type = Value::Type;

std::string real_text(double value) {
  std::string text = fmt::format("{}", value);
  if (std::isfinite(value) && text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

/// Writes `character` as a backslash and a letter if it is one of `plain`.
bool write_short_escape(std::string& out, std::string_view character, std::string_view plain,
                        std::string_view letters) {
  const std::size_t index = plain.find(character);
  if (index == std::string_view::npos) return false;
  out += '\\';
  out += letters[index];
  return true;
}

void write_python_string(std::string& out, std::string_view text) {
  const bool double_quotes =
      text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  const std::string_view quote = double_quotes ? "\"" : "'";
  out += quote;
  while (!text.empty()) {
    const std::string_view character = take_front(text);
    if (write_short_escape(out, character, "\\\n\r\t", "\\nrt")) continue;
    if (character == quote) out += '\\';
    if (is_printable(character)) {
      out += character;
    } else if (const std::int32_t code = code_point(character); code <= 0xFF) {
      out += fmt::format("\\x{:02x}", code);
    } else {
      out += code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
    }
  }
  out += quote;
}

void write_repr(std::string& out, const Value& value) {
  check_size(out.size());
  std::string_view separator;
  switch (value.type()) {
    case Type::undefined:
      out += "Undefined";
      return;
    case Type::none:
      out += "None";
      return;
    case Type::boolean:
      out += value.truthy() ? "True" : "False";
      return;
    case Type::integer:
      out += std::to_string(value.integer());
      return;
    case Type::real:
      out += real_text(value.real());
      return;
    case Type::string:
      return write_python_string(out, value.string());
    case Type::list:
    case Type::tuple:
      out += value.type() == Type::list ? '[' : '(';
      for (const Value& item : value.items()) {
        write_repr(out.append(std::exchange(separator, ", ")), item);
      }
      out += value.type() == Type::list ? "]" : value.items().size() == 1 ? ",)" : ")";
      return;
    case Type::dict:
      out += '{';
      for (const auto& [key, item] : value.entries()) {
        write_repr(out.append(std::exchange(separator, ", ")), key);
        write_repr(out.append(": "), item);
      }
      out += '}';
      return;
    default:  // Python would print an address
      fail("cannot print a '{}'", value.type_name());
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& out) : style_(style), out_(out) {}

  void write(const Value& value, std::size_t depth) {
    if (value.is_string()) return write_string(value.string());
    if (value.is_dict()) return write_dict(value.entries(), depth);
    if (value.type() != Type::list && value.type() != Type::tuple) {
      out_ += scalar_text(value);
      return;
    }
    out_ += '[';
    for (const Value& item : value.items()) {
      start_item(&item == value.items().data(), depth + 1);
      write(item, depth + 1);
    }
    if (!value.items().empty()) start_line(depth);
    out_ += ']';
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is_none()) return "null";
    RONDO_CHECK(value.is_number(), "Object of type {} is not JSON serializable", value.type_name());
    if (value.type() == Type::boolean) return value.truthy() ? "true" : "false";
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() > 0 ? "Infinity" : "-Infinity";
    return to_text(value);
  }

  void write_dict(Entries entries, std::size_t depth) {
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(),
                       [](const auto& a, const auto& b) { return less(a.first, b.first); });
    }
    out_ += '{';
    bool first = true;
    for (const auto& [key, item] : entries) {
      start_item(std::exchange(first, false), depth + 1);
      write_string(key.is_string() ? key.string() : scalar_text(key));
      out_ += style_.key_separator;
      write(item, depth + 1);
    }
    if (!entries.empty()) start_line(depth);
    out_ += '}';
  }

  void write_string(std::string_view text) {
    out_ += '"';
    while (!text.empty()) {
      const std::string_view character = take_front(text);
      if (write_short_escape(out_, character, "\"\\\n\r\t\b\f", "\"\\nrtbf")) continue;
      const std::int32_t code = code_point(character);
      if (code >= ' ' && (code <= '~' || !style_.ensure_ascii)) {
        out_ += character;
      } else if (code <= 0xFFFF) {
        out_ += fmt::format("\\u{:04x}", code);
      } else {  // a surrogate pair
        out_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
      }
    }
    out_ += '"';
  }

  void start_item(bool first, std::size_t depth) {
    if (!first) out_ += style_.item_separator;
    check_size(out_.size());
    start_line(depth);
  }

  void start_line(std::size_t depth) {
    if (!style_.indent) return;
    check_size(out_.size() + depth * style_.indent->size());
    out_ += '\n';
    for (std::size_t level = 0; level < depth; ++level) out_ += *style_.indent;
  }

  const JsonStyle& style_;
  std::string& out_;
};

const Value& format_field(std::string_view field, const Arguments& arguments, std::size_t& next) {
  for (const auto& argument : arguments.named) {
    if (argument.first == field) return argument.second;
  }
  std::size_t index = field.empty() ? next++ : arguments.positional.size();
  const char* end = std::from_chars(field.begin(), field.end(), index).ptr;
  RONDO_CHECK(end == field.end() && index < arguments.positional.size(),
              "the format field '{{{}}}' has no argument, or is not supported", field);
  return arguments.positional[index];
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_string()) return value.string();
  std::string text;
  if (value.is_defined()) write_repr(text, value);
  return text;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string text;
  JsonWriter(style, text).write(value, 0);
  return text;
}

std::string format_percent(std::string_view format, const Items& values) {
  std::string text;
  std::size_t used = 0;
  for (std::size_t i = 0; i < format.size(); ++i) {
    if (format[i] != '%' || format.substr(++i, 1) == "%") {
      text += format[i];
      continue;
    }
    RONDO_CHECK(used < values.size(), "not enough arguments for format string");
    const Value& value = values[used++];
    const std::string_view conversion = format.substr(i, 1);
    if (conversion == "r") {
      write_repr(text, value);
    } else {
      RONDO_CHECK(conversion == "s" || conversion == "d", "the format '%{}' is not supported",
                  conversion);
      text += to_text(conversion == "s" ? value : Value(value.integer()));
    }
    check_size(text.size());
  }
  RONDO_CHECK(used == values.size(), "not all arguments converted during string formatting");
  return text;
}

std::string format_braces(std::string_view format, const Arguments& arguments) {
  std::string text;
  std::size_t next = 0;
  for (std::size_t i = 0; i < format.size(); ++i) {
    if (format.substr(i, 2) == "{{" || format.substr(i, 2) == "}}") {
      text += format[i++];
    } else if (format[i] != '{' && format[i] != '}') {
      text += format[i];
    } else {
      const std::size_t close = format.find('}', i);
      RONDO_CHECK(close != std::string_view::npos && close > i, "a format has a single '{}'",
                  format[i]);
      text += to_text(format_field(format.substr(i + 1, close - i - 1), arguments, next));
      check_size(text.size());
      i = close;
    }
  }
  return text;
}

}  // namespace rondo::jinja
