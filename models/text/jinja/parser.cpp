#include "rondo/models/text/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "rondo/core/check.h"

namespace rondo::jinja {
namespace {

constexpr int kMaxNesting = 100;

}  // namespace

Parser::Nesting::Nesting(Parser& parser) : parser_(parser) {
  RONDO_CHECK(++parser_.depth_ <= kMaxNesting, "the template is nested over {} deep", kMaxNesting);
}

const Token& Parser::peek(std::size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& Parser::next() {
  const Token& token = peek();
  line_ = token.line;
  ++position_;
  return token;
}

bool Parser::sees(Words words, std::size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) &&
         std::find(words.begin(), words.end(), token.text) != words.end();
}

bool Parser::accept(std::string_view word) {
  if (!sees({word})) return false;
  next();
  return true;
}

void Parser::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("'{}'", word));
}

const std::string& Parser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) unexpected(description);
  return next().text;
}

void Parser::unexpected(std::string_view description) {
  fail("expected {}, found '{:.40}'", description, next().text);
}

Block Parser::parse_block(Words ends) {
  const Nesting nesting(*this);
  Block block;
  while (peek().kind != Token::Kind::end) {
    const Token& token = next();
    if (token.kind == Token::Kind::statement_begin) {
      if (sees(ends)) return block;
      block.push_back(parse_statement());
    } else {
      block.push_back({.line = token.line});
      block.back().expressions.push_back(
          token.kind == Token::Kind::text ? Expression{.value = token.text} : parse_tuple());
    }
    if (token.kind != Token::Kind::text) expect(Token::Kind::tag_end, "the end of the tag");
  }
  RONDO_CHECK(std::empty(ends), "the template ends without '{}'", *(ends.end() - 1));
  return block;
}

Block Parser::parse_body(std::string_view end) {
  expect(Token::Kind::tag_end, "the end of the tag");
  // These bodies are evaluated for their text, so they cannot leave a loop around them.
  const bool in_loop = std::exchange(in_loop_, false);
  Block body = parse_block({end});
  in_loop_ = in_loop;
  next();
  return body;
}

Statement Parser::parse_statement() {
  const std::string& tag = expect(Token::Kind::name, "the name of a tag");
  Statement statement{.line = line_};
  if (tag == "if") {
    parse_if(statement);
  } else if (tag == "for") {
    parse_for(statement);
  } else if (tag == "set") {
    parse_set(statement);
  } else if (tag == "macro") {
    parse_macro(statement);
  } else if (tag == "filter") {
    Expression text = parse_filter({.kind = Expression::Kind::capture});
    while (accept("|")) text = parse_filter(std::move(text));
    statement.expressions.push_back(std::move(text));
    statement.blocks.push_back(parse_body("endfilter"));
  } else if (tag == "generation") {
    statement.kind = Statement::Kind::scope;
    statement.blocks.push_back(parse_body("endgeneration"));
  } else if (tag == "break" || tag == "continue") {
    RONDO_CHECK(in_loop_, "'{}' is outside a loop", tag);
    statement.kind = tag == "break" ? Statement::Kind::break_loop : Statement::Kind::continue_loop;
  } else {
    RONDO_CHECK(!tag.starts_with("end") && tag != "else" && tag != "elif", "unexpected '{}'", tag);
    fail("the tag '{}' is not supported", tag);
  }
  return statement;
}

void Parser::parse_if(Statement& statement) {
  statement.kind = Statement::Kind::branch;
  do {
    statement.expressions.push_back(parse_tuple(false));
    expect(Token::Kind::tag_end, "the end of the tag");
    statement.blocks.push_back(parse_block({"elif", "else", "endif"}));
  } while (accept("elif"));
  if (accept("else")) {
    expect(Token::Kind::tag_end, "the end of the tag");
    statement.blocks.push_back(parse_block({"endif"}));
  }
  next();
}

void Parser::parse_for(Statement& statement) {
  statement.kind = Statement::Kind::loop;
  statement.expressions.push_back(parse_target());
  expect("in");
  statement.expressions.push_back(parse_tuple(false));
  if (accept("if")) statement.expressions.push_back(parse_expression());
  RONDO_CHECK(!sees({"recursive"}), "'recursive' loops are not supported");
  expect(Token::Kind::tag_end, "the end of the tag");
  const bool in_loop = std::exchange(in_loop_, true);
  statement.blocks.push_back(parse_block({"else", "endfor"}));
  in_loop_ = in_loop;
  statement.blocks.push_back(next().text == "else" ? parse_body("endfor") : Block());
}

void Parser::parse_set(Statement& statement) {
  statement.kind = Statement::Kind::assign;
  statement.expressions.push_back(sees({"."}, 1) ? parse_postfix(parse_primary()) : parse_target());
  const Expression::Kind target = statement.expressions[0].kind;
  RONDO_CHECK(target == Expression::Kind::variable || target == Expression::Kind::tuple ||
                  target == Expression::Kind::attribute,
              "'set' takes names, or an attribute of a namespace");
  if (accept("=")) {
    statement.expressions.push_back(parse_tuple());
    return;
  }
  Expression text{.kind = Expression::Kind::capture};
  while (accept("|")) text = parse_filter(std::move(text));
  statement.expressions.push_back(std::move(text));
  statement.blocks.push_back(parse_body("endset"));
}

void Parser::parse_macro(Statement& statement) {
  statement.kind = Statement::Kind::macro;
  statement.expressions.push_back(
      {.kind = Expression::Kind::variable, .name = expect(Token::Kind::name, "a name")});
  expect("(");
  while (!sees({")"})) {
    Expression parameter{.kind = Expression::Kind::named,
                         .name = expect(Token::Kind::name, "a parameter")};
    parameter.operands.push_back(
        accept("=") ? parse_expression() : Expression{.value = Value::undefined(parameter.name)});
    statement.expressions.push_back(std::move(parameter));
    if (!accept(",")) break;
  }
  expect(")");
  statement.blocks.push_back(parse_body("endmacro"));
}

Expression Parser::parse_target() {
  const Nesting nesting(*this);
  Expression targets{.kind = Expression::Kind::tuple};
  do {
    if (accept("(")) {
      targets.operands.push_back(parse_target());
      expect(")");
    } else {
      targets.operands.push_back(
          {.kind = Expression::Kind::variable, .name = expect(Token::Kind::name, "a name")});
    }
  } while (accept(","));
  return std::move(targets.operands.size() == 1 ? targets.operands[0] : targets);
}

}  // namespace rondo::jinja
