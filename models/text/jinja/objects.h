#pragma once

#include <ctime>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "rondo/models/text/jinja/value.h"

namespace rondo::jinja {

/// The one thing that a template can change from inside a loop.
class Namespace : public Object {
 public:
  explicit Namespace(const Entries& entries);
  std::string_view type_name() const override { return "Namespace"; }
  Value attribute(std::string_view name) const override;
  void set_attribute(std::string_view name, const Value& value) override;

 private:
  std::map<std::string, Value, std::less<>> attributes_;
};

/// The variable `loop`.
class Loop : public Object {
 public:
  explicit Loop(Items items) : items_(std::move(items)) {}
  std::string_view type_name() const override { return "LoopContext"; }
  Value attribute(std::string_view name) const override;

  std::size_t size() const { return items_.size(); }
  const Value& move_to(std::size_t index) { return items_[index_ = index]; }

 private:
  Items items_;
  std::size_t index_ = 0;
};

/// A macro or a global function.
class Function : public Object {
 public:
  explicit Function(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}
  std::string_view type_name() const override { return "function"; }
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  std::function<Value(const Arguments&)> body_;
};

// The global functions.
Value make_range(const Arguments& arguments);
Value make_dict(const Arguments& arguments);
Value raise_exception(const Arguments& arguments);
Value format_time(std::time_t time, const Arguments& arguments);

}  // namespace rondo::jinja
