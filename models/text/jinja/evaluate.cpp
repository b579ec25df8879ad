#include <algorithm>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/interpreter.h"
#include "rondo/models/text/jinja/operators.h"

namespace rondo::jinja {
namespace {

using Kind = Expression::Kind;

/// A value's bytes without those of its items, which a slice or a look-up does not read.
std::size_t shallow_bytes(const Value& value) {
  if (value.has_items()) return value.items().size() * kValueBytes;
  return value.is_dict() ? value.entries().size() * kValueBytes : value.bytes();
}

}  // namespace

Value Interpreter::evaluate(const Expression& expression) {
  const Step step(*this);
  const std::vector<Expression>& operands = expression.operands;
  switch (expression.kind) {
    case Kind::literal:
      return expression.value;
    case Kind::variable:
      return look_up(expression.name);
    case Kind::capture:
      return captured_;
    case Kind::list:
    case Kind::tuple:
    case Kind::dict:
      return evaluate_collection(expression);
    case Kind::attribute:
    case Kind::item:
    case Kind::slice:
      return evaluate_access(expression);
    case Kind::call:
      return evaluate_call(expression);
    case Kind::builtin:
      return apply(expression.builtin, evaluate(operands[0]), expression);
    case Kind::named:
      return evaluate(operands[0]);
    case Kind::binary: {
      const Value left = evaluate(operands[0]);
      Value result = apply_operator(expression.name, left, evaluate(operands[1]));
      charge(shallow_bytes(left) + shallow_bytes(result));
      return result;
    }
    case Kind::comparison:
      return evaluate_comparison(expression);
    case Kind::logical_not:
      return !evaluate(operands[0]).truthy();
    case Kind::logical_and:
    case Kind::logical_or: {
      Value left = evaluate(operands[0]);
      if (left.truthy() == (expression.kind == Kind::logical_or)) return left;
      return evaluate(operands[1]);
    }
    case Kind::conditional:
      return evaluate(operands[evaluate(operands[0]).truthy() ? 1 : 2]);
  }
  fail<Error>("unknown kind of expression");
}

Value Interpreter::look_up(std::string_view name) const {
  for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->outer.get()) {
    const auto found = scope->variables.find(name);
    if (found != scope->variables.end()) return found->second;
  }
  return Value::undefined(name);
}

Value Interpreter::evaluate_collection(const Expression& expression) {
  Items items;
  for (const Expression& operand : expression.operands) items.push_back(evaluate(operand));
  if (expression.kind == Kind::list) return Value::list(std::move(items));
  if (expression.kind == Kind::tuple) return Value::tuple(std::move(items));
  Entries entries;
  for (std::size_t i = 0; i < items.size(); i += 2) {
    charge(entries.size() * items[i].bytes());
    set_entry(entries, items[i], items[i + 1]);
  }
  return Value(std::move(entries));
}

Value Interpreter::evaluate_access(const Expression& expression) {
  const std::vector<Expression>& operands = expression.operands;
  const Value subject = evaluate(operands[0]);
  if (expression.kind == Kind::slice) {
    charge(shallow_bytes(subject));
    return get_slice(subject, evaluate(operands[1]), evaluate(operands[2]), evaluate(operands[3]));
  }
  // As in Jinja, `schema.items` is the method even where there is such a key.
  if (expression.kind == Kind::attribute && find_method(subject, expression.name) != nullptr) {
    return function([&expression](const Arguments&) -> Value {
      fail("the method '{}' can only be called where it is named", expression.name);
    });
  }
  const Value key = expression.kind == Kind::item ? evaluate(operands[1]) : expression.value;
  charge(key.bytes() + (subject.has_items() ? 0 : shallow_bytes(subject)));
  return get_item(subject, key);
}

Value Interpreter::evaluate_call(const Expression& expression) {
  const Expression& callee = expression.operands[0];
  Value target;
  if (callee.kind == Kind::attribute) {
    const Value subject = evaluate(callee.operands[0]);
    if (const Builtin method = find_method(subject, callee.name)) {
      return apply(method, subject, expression);
    }
    target = get_item(subject, callee.value);
    RONDO_CHECK(target.is_defined(), "the method '{}' of a '{}' is not supported", callee.name,
                subject.type_name());
  } else {
    target = evaluate(callee);
  }
  RONDO_CHECK(target.object() != nullptr, "'{}' object is not callable",
              target.require_defined().type_name());
  Value result = target.object()->call(evaluate_arguments(expression));
  charge(shallow_bytes(result));
  return result;
}

Value Interpreter::evaluate_comparison(const Expression& expression) {
  Value left = evaluate(expression.operands[0]);
  for (std::size_t i = 1; i < expression.operands.size(); ++i) {
    const Expression& link = expression.operands[i];
    Value right = evaluate(link.operands[0]);
    charge(link.name.ends_with("in") ? right.bytes() : std::min(left.bytes(), right.bytes()));
    if (!compare(link.name, left, right)) return false;
    left = std::move(right);
  }
  return true;
}

Arguments Interpreter::evaluate_arguments(const Expression& call) {
  Arguments arguments;
  const auto add_named = [&](const std::string& name, const Value& value) {
    charge(name.size() + arguments.named.size() * kValueBytes);  // each is compared with the others
    arguments.named.emplace_back(name, value);
  };
  for (std::size_t i = 1; i < call.operands.size(); ++i) {
    const Expression& operand = call.operands[i];
    Value value = evaluate(operand);
    if (operand.kind != Kind::named) {
      arguments.positional.push_back(std::move(value));
    } else if (operand.name == "*") {
      charge(shallow_bytes(value) * (value.is_string() ? kValueBytes : 1));
      for (Value& item : value.iterate()) arguments.positional.push_back(std::move(item));
    } else if (operand.name == "**") {
      for (const auto& entry : value.entries()) add_named(entry.first.string(), entry.second);
    } else {
      add_named(operand.name, value);
    }
  }
  return arguments;
}

Value Interpreter::apply(Builtin builtin, const Value& subject, const Expression& call) {
  const Arguments arguments = evaluate_arguments(call);
  // Templates ask for the length of the conversation at every message.
  const bool constant_time = call.name == "length" && !subject.is_string();
  if (!constant_time) charge(subject.bytes() + arguments.bytes());
  Value result = builtin(subject, arguments);
  charge(result.bytes());
  return result;
}

}  // namespace rondo::jinja
