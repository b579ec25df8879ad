#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace rondo::jinja {

/// No value, and no rendering, may be larger than this.
constexpr std::size_t kMaxBytes = std::size_t{64} << 20;
/// What a value counts for towards that, besides its contents.
constexpr std::size_t kValueBytes = 32;

/// Throws if `bytes` is over kMaxBytes. Call it before making something that large.
void check_size(std::size_t bytes);

class Object;
class Value;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

/// An immutable Python value, or Jinja's "undefined". Copies share their contents. An accessor
/// throws InputError on a value of another type.
class Value {
 public:
  enum class Type : std::uint8_t {
    undefined,
    none,
    boolean,
    integer,
    real,
    string,
    list,
    tuple,
    generator,
    dict,
    object,
  };

  /// Undefined.
  Value() = default;
  Value(bool value) : type_(Type::boolean), integer_(value) {}
  Value(std::int64_t value) : type_(Type::integer), integer_(value) {}
  Value(double value) : type_(Type::real), real_(value) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  /// The keys must differ.
  explicit Value(Entries entries);
  /// The object must outlive the value.
  explicit Value(Object* object) : type_(Type::object), object_(object) {}

  // Out of line, which halves the time to compile the interpreter.
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  static Value none();
  /// `name` is for the message if the template goes on to use the value.
  static Value undefined(std::string_view name);
  static Value list(Items items, Type type = Type::list);
  static Value tuple(Items items) { return list(std::move(items), Type::tuple); }
  static Value count(std::size_t value) { return static_cast<std::int64_t>(value); }

  Type type() const { return type_; }
  /// Python's name for the type.
  std::string_view type_name() const;
  bool is_defined() const { return type_ != Type::undefined; }
  bool is_none() const { return type_ == Type::none; }
  /// Neither undefined nor none: an optional argument that was given.
  bool is_set() const { return type_ > Type::none; }
  /// As in Python, a boolean is an integer.
  bool is_integer() const { return type_ == Type::boolean || type_ == Type::integer; }
  bool is_number() const { return is_integer() || type_ == Type::real; }
  bool is_string() const { return type_ == Type::string; }
  bool has_items() const { return type_ >= Type::list && type_ <= Type::generator; }
  bool is_dict() const { return type_ == Type::dict; }

  bool truthy() const;
  std::int64_t integer() const;
  double real() const;
  const std::string& string() const;
  const Items& items() const;
  const Entries& entries() const;
  /// Null if this is not an object.
  Object* object() const { return type_ == Type::object ? object_ : nullptr; }
  /// Throws if this is undefined.
  const Value& require_defined() const;

  /// The entry of a dict, or null.
  const Value* find(const Value& key) const;
  /// What a `for` loop visits: items, keys or characters.
  Items iterate() const;
  /// The size with everything inside, counting shared parts each time.
  std::size_t bytes() const;
  /// The same for copies of one string, list or dict; null for other types.
  const void* identity() const { return is_defined() ? contents_.get() : nullptr; }

  friend bool operator==(const Value& a, const Value& b);

 private:
  void require(bool condition, std::string_view expected) const;
  void add_child(const Value& child);

  Type type_ = Type::undefined;
  std::uint16_t depth_ = 0;
  std::uint32_t content_bytes_ = 0;
  union {
    std::int64_t integer_ = 0;
    double real_;
    Object* object_;
  };
  std::shared_ptr<const void> contents_;
};

struct Arguments {
  Items positional;
  std::vector<std::pair<std::string, Value>> named;

  /// One value for each of `parameters`: undefined if the call did not give it.
  Items bind(std::initializer_list<std::string_view> parameters) const;
  std::size_t bytes() const;
};

/// What is not data: a namespace, a macro, `loop`, a function. The rendering owns them all, so a
/// template can make no cycle of references.
class Object {
 public:
  virtual ~Object() = default;
  virtual std::string_view type_name() const = 0;
  virtual Value attribute(std::string_view name) const { return Value::undefined(name); }
  virtual void set_attribute(std::string_view name, const Value& value);
  virtual bool is_callable() const { return false; }
  virtual Value call(const Arguments& arguments);
};

}  // namespace rondo::jinja
