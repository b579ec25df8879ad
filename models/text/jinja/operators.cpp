#include "rondo/models/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/print.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

using Type = Value::Type;

bool is_array(const Value& value) {
  return value.type() == Type::list || value.type() == Type::tuple;
}

Value real_arithmetic(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "**") return std::pow(a, b);
  RONDO_CHECK(b != 0, "division by zero");
  if (op == "/") return a / b;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == "%" ? remainder : std::round((a - remainder) / b);
}

Value integer_arithmetic(std::string_view op, std::int64_t a, std::int64_t b) {
  std::int64_t result = 1;
  bool overflow = false;
  if (op == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == "**") {
    for (; b > 0 && !overflow; b /= 2) {
      overflow = (b % 2 == 1 && __builtin_mul_overflow(result, a, &result)) ||
                 (b > 1 && __builtin_mul_overflow(a, a, &a));
    }
  } else if (a == std::numeric_limits<std::int64_t>::min() && b == -1) {
    overflow = true;
  } else {
    RONDO_CHECK(b != 0, "division by zero");
    const bool round_down = a % b != 0 && (a < 0) != (b < 0);
    result = op == "//" ? a / b - (round_down ? 1 : 0) : a % b + (round_down ? b : 0);
  }
  RONDO_CHECK(!overflow, "the result of '{}' does not fit in 64 bits", op);
  return result;
}

Value concatenate(const Value& a, const Value& b) {
  RONDO_CHECK(a.type() == b.type(), "can only concatenate {0} (not \"{1}\") to {0}", a.type_name(),
              b.type_name());
  if (a.is_string()) return a.string() + b.string();
  Items items = a.items();
  items.insert(items.end(), b.items().begin(), b.items().end());
  return Value::list(std::move(items), a.type());
}

Value repeat(const Value& value, std::int64_t times) {
  times = value.truthy() ? std::clamp<std::int64_t>(times, 0, kMaxBytes + 1) : 0;
  check_size((value.bytes() - kValueBytes) * times);
  if (value.is_string()) {
    std::string text;
    while (times-- > 0) text += value.string();
    return text;
  }
  Items items;
  while (times-- > 0) items.insert(items.end(), value.items().begin(), value.items().end());
  return Value::list(std::move(items), value.type());
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) {
    return find_text(container.string(), item.string()) != std::string_view::npos;
  }
  if (container.is_dict()) return container.find(item) != nullptr;
  if (!container.is_defined()) return false;
  RONDO_CHECK(container.has_items(), "argument of type '{}' is not iterable",
              container.type_name());
  const Items& items = container.items();
  return std::find(items.begin(), items.end(), item) != items.end();
}

/// Calls `visit(index)` for each index that a slice of `size` items has.
template <class Visit>
void visit_slice(std::int64_t size, const Value& start, const Value& stop, const Value& step,
                 const Visit& visit) {
  const std::int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  RONDO_CHECK(stride != 0, "slice step cannot be zero");
  const std::int64_t low = stride > 0 ? 0 : -1;
  const std::int64_t high = size + low;
  const auto resolve = [&](const Value& bound, std::int64_t otherwise) {
    if (bound.is_none()) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low, high);
  };
  const std::int64_t end = resolve(stop, stride > 0 ? high : low);
  for (std::int64_t i = resolve(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end;
       i += stride) {
    visit(i);
  }
}

}  // namespace

Value apply_operator(std::string_view op, const Value& a, const Value& b) {
  if (op == "~") return to_text(a) + to_text(b);
  if (op == "%" && a.is_string()) {
    return format_percent(a.string(), b.type() == Type::tuple ? b.items() : Items{b});
  }
  a.require_defined();
  b.require_defined();
  if (a.is_integer() && b.is_integer() && op != "/" && (op != "**" || b.integer() >= 0)) {
    return integer_arithmetic(op, a.integer(), b.integer());
  }
  if (a.is_number() && b.is_number()) return real_arithmetic(op, a.real(), b.real());
  if (op == "+" && (a.is_string() || is_array(a))) return concatenate(a, b);
  if (op == "*" && (a.is_string() || is_array(a)) && b.is_integer()) return repeat(a, b.integer());
  if (op == "*" && (b.is_string() || is_array(b)) && a.is_integer()) return repeat(b, a.integer());
  fail("unsupported operand type(s) for {}: '{}' and '{}'", op, a.type_name(), b.type_name());
}

bool less(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return a.integer() < b.integer();
  if (a.is_number() && b.is_number()) return a.real() < b.real();
  if (a.is_string() && b.is_string()) return a.string() < b.string();
  RONDO_CHECK(is_array(a) && a.type() == b.type(), "cannot order '{}' and '{}'",
              a.require_defined().type_name(), b.require_defined().type_name());
  const auto [left, right] =
      std::mismatch(a.items().begin(), a.items().end(), b.items().begin(), b.items().end());
  return right != b.items().end() && (left == a.items().end() || less(*left, *right));
}

bool compare(std::string_view op, const Value& a, const Value& b) {
  if (op == "==") return a == b;
  if (op == "!=") return a != b;
  if (op == "in") return contains(b, a);
  if (op == "not in") return !contains(b, a);
  return (op[0] == '<' ? less(a, b) : less(b, a)) || (op.ends_with('=') && a == b);
}

Value get_item(const Value& value, const Value& key) {
  if (value.require_defined().is_dict()) {
    if (const Value* found = value.find(key)) return *found;
  } else if (key.is_integer() && is_array(value)) {
    const std::int64_t size = std::ssize(value.items());
    const std::int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) return value.items()[index];
  } else if (key.is_integer() && value.is_string()) {
    std::string_view rest = value.string();
    const bool forward = key.integer() >= 0;
    for (std::int64_t skip = forward ? key.integer() : -(key.integer() + 1); !rest.empty();) {
      const std::string_view character = forward ? take_front(rest) : take_back(rest);
      if (skip-- == 0) return character;
    }
  } else if (key.is_string() && value.object() != nullptr) {
    return value.object()->attribute(key.string());
  }
  if (key.is_string()) return Value::undefined(key.string());
  return key.is_integer() ? Value::undefined(fmt::format("item {}", key.integer())) : Value();
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (value.require_defined().is_string()) {
    std::vector<std::string_view> characters;
    for (std::string_view rest = value.string(); !rest.empty();) {
      characters.push_back(take_front(rest));
    }
    std::string text;
    visit_slice(std::ssize(characters), start, stop, step,
                [&](std::int64_t i) { text += characters[i]; });
    return text;
  }
  RONDO_CHECK(is_array(value), "'{}' object is not subscriptable", value.type_name());
  Items items;
  visit_slice(std::ssize(value.items()), start, stop, step,
              [&](std::int64_t i) { items.push_back(value.items()[i]); });
  return Value::list(std::move(items), value.type());
}

void set_entry(Entries& entries, const Value& key, const Value& value) {
  for (auto& entry : entries) {
    if (entry.first == key) {
      entry.second = value;
      return;
    }
  }
  entries.emplace_back(key, value);
}

}  // namespace rondo::jinja
