#include <algorithm>
#include <charconv>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/parser.h"

namespace rondo::jinja {
namespace {

using Kind = Expression::Kind;

// A chain such as a + b + c grows the tree with no recursion in the parser.
constexpr int kMaxHeight = 200;

void add_operand(Expression& parent, Expression operand) {
  RONDO_CHECK(operand.height < kMaxHeight, "an expression is nested over {} deep", kMaxHeight);
  parent.height = std::max(parent.height, operand.height + 1);
  parent.operands.push_back(std::move(operand));
}

Expression node(Kind kind, Expression first, std::string_view name = {}) {
  Expression result{.kind = kind, .name = std::string(name)};
  add_operand(result, std::move(first));
  return result;
}

Expression node(Kind kind, Expression first, Expression second, std::string_view name = {}) {
  Expression result = node(kind, std::move(first), name);
  add_operand(result, std::move(second));
  return result;
}

template <class Number>
Expression number_literal(std::string_view text) {
  Number number = 0;
  RONDO_CHECK(std::from_chars(text.begin(), text.end(), number).ec == std::errc(),
              "the number {:.40} is out of range", text);
  return {.value = number};
}

/// From 0 for the loosest; -1 if the token is no arithmetic operator.
int precedence_of(const Token& token) {
  if (token.kind != Token::Kind::symbol) return -1;
  const std::string& op = token.text;
  if (op == "+" || op == "-") return 0;
  if (op == "~") return 1;
  if (op == "*" || op == "/" || op == "//" || op == "%") return 2;
  return op == "**" ? 3 : -1;
}

}  // namespace

Expression Parser::parse_tuple(bool with_conditional) {
  Expression first = with_conditional ? parse_expression() : parse_or();
  if (!sees({","})) return first;
  Expression tuple = node(Kind::tuple, std::move(first));
  while (accept(",") && !sees({")"}) && peek().kind != Token::Kind::tag_end) {
    add_operand(tuple, with_conditional ? parse_expression() : parse_or());
  }
  return tuple;
}

Expression Parser::parse_expression() {
  const Nesting nesting(*this);
  Expression result = parse_or();
  while (accept("if")) {
    result = node(Kind::conditional, parse_or(), std::move(result));
    add_operand(result, accept("else") ? parse_expression() : Expression());
  }
  return result;
}

Expression Parser::parse_or() {
  Expression result = parse_and();
  while (accept("or")) result = node(Kind::logical_or, std::move(result), parse_and());
  return result;
}

Expression Parser::parse_and() {
  Expression result = parse_not();
  while (accept("and")) result = node(Kind::logical_and, std::move(result), parse_not());
  return result;
}

Expression Parser::parse_not() {
  if (!accept("not")) return parse_comparison();
  const Nesting nesting(*this);
  return node(Kind::logical_not, parse_not());
}

Expression Parser::parse_comparison() {
  Expression chain = node(Kind::comparison, parse_binary(0));
  while (sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1))) {
    const std::string op = accept("not") ? "not " + next().text : next().text;
    add_operand(chain, node(Kind::binary, parse_binary(0), op));
  }
  return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
}

Expression Parser::parse_binary(int precedence) {
  Expression result = parse_unary();
  while (sees({"|", "is"})) {
    result = next().text == "|" ? parse_filter(std::move(result)) : parse_test(std::move(result));
  }
  while (precedence_of(peek()) >= precedence) {
    const Token& op = next();
    result = node(Kind::binary, std::move(result), parse_binary(precedence_of(op) + 1), op.text);
  }
  return result;
}

Expression Parser::parse_unary() {
  if (!sees({"-", "+"})) return parse_postfix(parse_primary());
  const Nesting nesting(*this);
  const std::string& op = next().text;
  return node(Kind::binary, {.value = Value::count(0)}, parse_unary(), op);
}

Expression Parser::parse_primary() {
  if (accept("[")) return parse_collection(Kind::list, "]");
  if (accept("{")) return parse_collection(Kind::dict, "}");
  if (accept("(")) {
    Expression inner = sees({")"}) ? Expression{.kind = Kind::tuple} : parse_tuple();
    expect(")");
    return inner;
  }
  if (peek().kind == Token::Kind::string) {
    std::string text;
    while (peek().kind == Token::Kind::string) text += next().text;
    return {.value = std::move(text)};
  }
  if (peek().kind == Token::Kind::number) {
    const std::string& text = next().text;
    return text.find_first_of(".eE") == std::string::npos ? number_literal<std::int64_t>(text)
                                                          : number_literal<double>(text);
  }
  const std::string& name = expect(Token::Kind::name, "an expression");
  if (name == "true" || name == "True") return {.value = true};
  if (name == "false" || name == "False") return {.value = false};
  if (name == "none" || name == "None") return {.value = Value::none()};
  return {.kind = Kind::variable, .name = name};
}

Expression Parser::parse_collection(Kind kind, std::string_view close) {
  Expression result{.kind = kind};
  while (!sees({close})) {
    add_operand(result, parse_expression());
    if (kind == Kind::dict) {
      expect(":");
      add_operand(result, parse_expression());
    }
    if (!accept(",")) break;
  }
  expect(close);
  return result;
}

Expression Parser::parse_postfix(Expression subject) {
  while (true) {
    if (accept("[")) {
      subject = parse_subscript(std::move(subject));
      expect("]");
    } else if (sees({"("})) {
      subject = node(Kind::call, std::move(subject));
      parse_arguments(subject);
    } else if (!accept(".")) {
      return subject;
    } else if (peek().kind == Token::Kind::number) {
      subject = node(Kind::item, std::move(subject), parse_primary());
    } else {
      subject = node(Kind::attribute, std::move(subject), expect(Token::Kind::name, "a name"));
      subject.value = subject.name;
    }
  }
}

Expression Parser::parse_subscript(Expression subject) {
  const Expression none{.value = Value::none()};
  Expression result = node(Kind::item, std::move(subject), sees({":"}) ? none : parse_expression());
  if (accept(":")) {
    result.kind = Kind::slice;
    add_operand(result, sees({":", "]"}) ? none : parse_expression());
    add_operand(result, accept(":") && !sees({"]"}) ? parse_expression() : none);
  }
  return result;
}

Expression Parser::parse_filter(Expression subject) {
  Expression filter =
      node(Kind::builtin, std::move(subject), expect(Token::Kind::name, "a filter"));
  filter.builtin = find_filter(filter.name);
  if (sees({"("})) parse_arguments(filter);
  return filter;
}

Expression Parser::parse_test(Expression subject) {
  const bool negated = accept("not");
  Expression test = node(Kind::builtin, std::move(subject), expect(Token::Kind::name, "a test"));
  test.builtin = find_test(test.name);
  const Token::Kind following = peek().kind;
  if (sees({"("})) {
    parse_arguments(test);
  } else if (following == Token::Kind::string || following == Token::Kind::number ||
             sees({"[", "{"}) || (following == Token::Kind::name && !sees({"else", "or", "and"}))) {
    add_operand(test, parse_postfix(parse_primary()));
  }
  if (negated) return node(Kind::logical_not, std::move(test));
  return test;
}

void Parser::parse_arguments(Expression& call) {
  expect("(");
  while (!sees({")"})) {
    if (sees({"*", "**"})) {
      const std::string& stars = next().text;
      add_operand(call, node(Kind::named, parse_expression(), stars));
    } else if (sees({"="}, 1)) {
      const std::string& name = expect(Token::Kind::name, "a name");
      next();
      add_operand(call, node(Kind::named, parse_expression(), name));
    } else {
      add_operand(call, parse_expression());
    }
    if (!accept(",")) break;
  }
  expect(")");
}

}  // namespace rondo::jinja
