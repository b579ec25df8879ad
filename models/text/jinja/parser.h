#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/models/text/jinja/lexer.h"
#include "rondo/models/text/jinja/syntax.h"

namespace rondo::jinja {

/// Recursive descent, with Jinja's precedences. Statements are in parser.cpp, and expressions in
/// parse_expression.cpp.
class Parser {
 public:
  /// After an InputError, `line` is where it arose.
  Parser(std::span<const Token> tokens, int& line) : tokens_(tokens), line_(line) {}

  Block parse_template() { return parse_block({}); }

 private:
  using Words = std::initializer_list<std::string_view>;

  /// Counts one level of recursion while it lives.
  class Nesting {
   public:
    explicit Nesting(Parser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --parser_.depth_; }

   private:
    Parser& parser_;
  };

  const Token& peek(std::size_t ahead = 0) const;
  const Token& next();
  /// Whether the token is one of these names or symbols.
  bool sees(Words words, std::size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const std::string& expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void unexpected(std::string_view description);

  /// Stops before the name of a tag in `ends`.
  Block parse_block(Words ends);
  /// The end of an opening tag, a block, and the name of its closing tag.
  Block parse_body(std::string_view end);
  Statement parse_statement();
  void parse_if(Statement& statement);
  void parse_for(Statement& statement);
  void parse_set(Statement& statement);
  void parse_macro(Statement& statement);
  Expression parse_target();

  /// One expression, or several with commas.
  Expression parse_tuple(bool with_conditional = true);
  Expression parse_expression();
  Expression parse_or();
  Expression parse_and();
  Expression parse_not();
  Expression parse_comparison();
  Expression parse_binary(int precedence);
  Expression parse_unary();
  Expression parse_primary();
  Expression parse_collection(Expression::Kind kind, std::string_view close);
  Expression parse_postfix(Expression subject);
  Expression parse_subscript(Expression subject);
  Expression parse_filter(Expression subject);
  Expression parse_test(Expression subject);
  void parse_arguments(Expression& call);

  std::span<const Token> tokens_;
  int& line_;
  std::size_t position_ = 0;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace rondo::jinja
