#include "rondo/models/text/jinja/objects.h"

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/operators.h"
#include "rondo/models/text/jinja/print.h"

namespace rondo::jinja {
namespace {

// The same as in Jinja's sandbox.
constexpr std::size_t kMaxRange = 100'000;

}  // namespace

Namespace::Namespace(const Entries& entries) {
  for (const auto& [key, value] : entries) attributes_[key.string()] = value;
}

Value Namespace::attribute(std::string_view name) const {
  const auto found = attributes_.find(name);
  return found != attributes_.end() ? found->second : Value::undefined(name);
}

void Namespace::set_attribute(std::string_view name, const Value& value) {
  attributes_[std::string(name)] = value;
}

Value Loop::attribute(std::string_view name) const {
  const std::size_t left = items_.size() - index_ - 1;
  if (name == "index0") return Value::count(index_);
  if (name == "index") return Value::count(index_ + 1);
  if (name == "first") return index_ == 0;
  if (name == "last") return left == 0;
  if (name == "length") return Value::count(items_.size());
  if (name == "revindex0") return Value::count(left);
  if (name == "revindex") return Value::count(left + 1);
  if (name == "depth0") return Value::count(0);
  if (name == "depth") return Value::count(1);
  if (name == "previtem" && index_ > 0) return items_[index_ - 1];
  if (name == "nextitem" && left > 0) return items_[index_ + 1];
  return Value::undefined(name);
}

Value make_range(const Arguments& arguments) {
  const Items given = arguments.bind({"start", "stop", "step"});
  const bool has_start = arguments.positional.size() > 1;
  const std::int64_t stop = given[has_start ? 1 : 0].integer();
  const std::int64_t step = given[2].is_defined() ? given[2].integer() : 1;
  RONDO_CHECK(step != 0, "the step of a range must not be zero");
  Items items;
  for (std::int64_t i = has_start ? given[0].integer() : 0; step > 0 ? i < stop : i > stop;) {
    RONDO_CHECK(items.size() < kMaxRange, "a range is over the limit of {} items", kMaxRange);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::list(std::move(items));
}

Value make_dict(const Arguments& arguments) {
  RONDO_CHECK(arguments.positional.size() <= 1, "expected at most one mapping");
  Entries entries = arguments.positional.empty() ? Entries() : arguments.positional[0].entries();
  for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
  return Value(std::move(entries));
}

Value raise_exception(const Arguments& arguments) {
  fail("{:.1000}", to_text(arguments.bind({"message"})[0]));
}

Value format_time(std::time_t time, const Arguments& arguments) {
  const std::string format = arguments.bind({"format"})[0].string();
  std::tm local{};
  RONDO_CHECK(::localtime_r(&time, &local) != nullptr, "the time {} is out of range", time);
  char text[1024];
  const std::size_t length = std::strftime(text, sizeof(text), format.c_str(), &local);
  RONDO_CHECK(length > 0 || format.empty(), "strftime_now: the date is too long");
  return std::string_view(text, length);
}

}  // namespace rondo::jinja
