#include "rondo/models/text/jinja/value.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

// Comparing, printing and destroying a value recurse.
constexpr int kMaxDepth = 300;

}  // namespace

void check_size(std::size_t bytes) {
  RONDO_CHECK(bytes <= kMaxBytes, "a text or list is over the limit of {}",
              format_bytes(kMaxBytes));
}

Value::Value(std::string text) : type_(Type::string), content_bytes_(text.size()) {
  check_size(text.size());
  contents_ = std::make_shared<std::string>(std::move(text));
}

Value::Value(Entries entries) : type_(Type::dict) {
  for (const auto& [key, value] : entries) {
    add_child(key);
    add_child(value);
  }
  contents_ = std::make_shared<Entries>(std::move(entries));
}

Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value Value::none() {
  Value value;
  value.type_ = Type::none;
  return value;
}

Value Value::undefined(std::string_view name) {
  Value value;
  value.contents_ = std::make_shared<std::string>(name.substr(0, 60));
  return value;
}

Value Value::list(Items items, Type type) {
  Value value;
  value.type_ = type;
  for (const Value& item : items) value.add_child(item);
  value.contents_ = std::make_shared<Items>(std::move(items));
  return value;
}

void Value::add_child(const Value& child) {
  check_size(content_bytes_ + child.bytes());
  content_bytes_ += child.bytes();
  RONDO_CHECK(child.depth_ < kMaxDepth, "a value is nested over {} deep", kMaxDepth);
  depth_ = std::max<int>(depth_, child.depth_ + 1);
}

std::size_t Value::bytes() const { return kValueBytes + content_bytes_; }

std::string_view Value::type_name() const {
  constexpr std::string_view kNames[] = {"Undefined", "NoneType", "bool",  "int",       "float",
                                         "str",       "list",     "tuple", "generator", "dict"};
  return type_ == Type::object ? object_->type_name() : kNames[static_cast<int>(type_)];
}

bool Value::truthy() const {
  if (is_number()) return real() != 0;
  if (type_ == Type::generator || type_ == Type::object) return true;
  return content_bytes_ != 0;
}

const Value& Value::require_defined() const {
  if (is_defined()) return *this;
  if (!contents_) fail("a value that is needed is undefined");
  fail("'{}' is undefined", *static_cast<const std::string*>(contents_.get()));
}

void Value::require(bool condition, std::string_view expected) const {
  RONDO_CHECK(condition, "expected {}, found '{}'", expected, require_defined().type_name());
}

std::int64_t Value::integer() const {
  require(is_integer(), "an integer");
  return integer_;
}

double Value::real() const {
  require(is_number(), "a number");
  return is_integer() ? static_cast<double>(integer_) : real_;
}

const std::string& Value::string() const {
  require(is_string(), "a string");
  return *static_cast<const std::string*>(contents_.get());
}

const Items& Value::items() const {
  require(has_items(), "a list");
  return *static_cast<const Items*>(contents_.get());
}

const Entries& Value::entries() const {
  require(is_dict(), "a mapping");
  return *static_cast<const Entries*>(contents_.get());
}

const Value* Value::find(const Value& key) const {
  for (const auto& entry : entries()) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

Items Value::iterate() const {
  if (has_items()) return items();
  Items result;
  if (is_dict()) {
    for (const auto& entry : entries()) result.push_back(entry.first);
  } else if (is_string()) {
    check_size(string().size() * kValueBytes);
    for (std::string_view rest = string(); !rest.empty();) result.emplace_back(take_front(rest));
  } else {
    RONDO_CHECK(!is_defined(), "'{}' object is not iterable", type_name());
  }
  return result;
}

bool operator==(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return a.integer_ == b.integer_;
  if (a.is_number() && b.is_number()) return a.real() == b.real();
  if (a.type_ != b.type_) return false;
  if (a.is_string()) return a.string() == b.string();
  if (a.has_items()) return a.items() == b.items();
  if (!a.is_dict()) return a.object() == b.object();
  if (a.entries().size() != b.entries().size()) return false;
  for (const auto& [key, value] : a.entries()) {
    const Value* other = b.find(key);
    if (other == nullptr || *other != value) return false;
  }
  return true;
}

Items Arguments::bind(std::initializer_list<std::string_view> parameters) const {
  RONDO_CHECK(positional.size() <= parameters.size(), "expected at most {} arguments, found {}",
              parameters.size(), positional.size());
  Items values = positional;
  values.resize(parameters.size());
  for (const auto& [name, value] : named) {
    const auto* found = std::find(parameters.begin() + positional.size(), parameters.end(), name);
    RONDO_CHECK(found != parameters.end(), "unexpected argument '{}'", name);
    values[found - parameters.begin()] = value;
  }
  return values;
}

std::size_t Arguments::bytes() const {
  std::size_t total = 0;
  for (const Value& value : positional) total += value.bytes();
  for (const auto& argument : named) total += argument.second.bytes();
  return total;
}

void Object::set_attribute(std::string_view name, const Value&) {
  fail("cannot set '{}' on a '{}': only a namespace can change", name, type_name());
}

Value Object::call(const Arguments&) { fail("'{}' object is not callable", type_name()); }

}  // namespace rondo::jinja
