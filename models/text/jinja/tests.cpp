// What may follow `is`.

#include <map>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/builtins.h"
#include "rondo/models/text/jinja/operators.h"
#include "rondo/models/text/jinja/print.h"
#include "rondo/models/text/jinja/strings.h"

namespace rondo::jinja {
namespace {

using Type = Value::Type;

Value other(const Arguments& arguments) {
  RONDO_CHECK(arguments.positional.size() == 1, "this test takes one argument");
  return arguments.positional[0];
}

template <Type... kTypes>
Value has_type(const Value& value, const Arguments&) {
  return ((value.type() == kTypes) || ...);
}

template <char... kOperator>
Value comparison(const Value& value, const Arguments& arguments) {
  constexpr char kName[] = {kOperator..., '\0'};
  return compare(kName, value, other(arguments));
}

template <bool kValue>
Value is_boolean(const Value& value, const Arguments&) {
  return value.type() == Type::boolean && value.truthy() == kValue;
}

template <std::int64_t kRemainder>
Value has_parity(const Value& value, const Arguments&) {
  return apply_operator("%", value, std::int64_t{2}) == Value(kRemainder);
}

template <Case kCase, Case kOpposite>
Value has_case(const Value& value, const Arguments&) {
  const std::string text = to_text(value);
  return text == change_case(text, kCase) && text != change_case(text, kOpposite);
}

Value is_defined(const Value& value, const Arguments&) { return value.is_defined(); }

Value is_callable(const Value& value, const Arguments&) {
  return !value.is_defined() || (value.object() != nullptr && value.object()->is_callable());
}

Value is_divisible(const Value& value, const Arguments& arguments) {
  return !apply_operator("%", value, other(arguments)).truthy();
}

Value is_same(const Value& value, const Arguments& arguments) {
  const Value second = other(arguments);
  return value.type() == second.type() && value.identity() == second.identity() && value == second;
}

}  // namespace

Builtin find_test(std::string_view name) {
  using enum Value::Type;
  static const std::map<std::string_view, Builtin> kTests = {
      {"boolean", has_type<boolean>},
      {"callable", is_callable},
      {"defined", is_defined},
      {"divisibleby", is_divisible},
      {"even", has_parity<0>},
      {"false", is_boolean<false>},
      {"float", has_type<real>},
      {"in", comparison<'i', 'n'>},
      {"integer", has_type<integer>},
      {"iterable", has_type<undefined, string, list, tuple, generator, dict>},
      {"lower", has_case<Case::lower, Case::upper>},
      {"mapping", has_type<dict>},
      {"none", has_type<none>},
      {"number", has_type<boolean, integer, real>},
      {"odd", has_parity<1>},
      {"sameas", is_same},
      {"sequence", has_type<undefined, string, list, tuple, dict>},
      {"string", has_type<string>},
      {"true", is_boolean<true>},
      {"undefined", has_type<undefined>},
      {"upper", has_case<Case::upper, Case::lower>},
      {"==", comparison<'=', '='>},
      {"eq", comparison<'=', '='>},
      {"equalto", comparison<'=', '='>},
      {"!=", comparison<'!', '='>},
      {"ne", comparison<'!', '='>},
      {"<", comparison<'<'>},
      {"lt", comparison<'<'>},
      {"lessthan", comparison<'<'>},
      {"<=", comparison<'<', '='>},
      {"le", comparison<'<', '='>},
      {">", comparison<'>'>},
      {"gt", comparison<'>'>},
      {"greaterthan", comparison<'>'>},
      {">=", comparison<'>', '='>},
      {"ge", comparison<'>', '='>},
  };
  const auto found = kTests.find(name);
  RONDO_CHECK(found != kTests.end(), "the test '{}' is not supported", name);
  return found->second;
}

}  // namespace rondo::jinja
