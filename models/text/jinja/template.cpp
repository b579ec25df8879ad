#include "rondo/models/text/jinja/template.h"

#include <set>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/interpreter.h"
#include "rondo/models/text/jinja/lexer.h"
#include "rondo/models/text/jinja/parser.h"

namespace rondo::jinja {
namespace {

constexpr std::size_t kMaxSourceBytes = std::size_t{1} << 20;

}  // namespace

struct Template::Program {
  std::string origin;
  Block body;
  std::set<std::string, std::less<>> words;
};

Template::Template(std::string_view source, std::string origin) {
  RONDO_CHECK(source.size() <= kMaxSourceBytes, "{}: the template is over the limit of {}", origin,
              format_bytes(kMaxSourceBytes));
  auto program = std::make_shared<Program>();
  program->origin = std::move(origin);
  int line = 1;
  try {
    const std::vector<Token> tokens = tokenize(source, line);
    program->body = Parser(tokens, line).parse_template();
    for (const Token& token : tokens) {
      if (token.kind == Token::Kind::name || token.kind == Token::Kind::string) {
        program->words.insert(token.text);
      }
    }
  } catch (const InputError& error) {
    fail("{}, line {}: {}", program->origin, line, error.what());
  }
  program_ = std::move(program);
}

Rendering Template::render(const Variables& variables, std::time_t now) const {
  Interpreter interpreter(variables, now);
  try {
    return interpreter.run(program_->body);
  } catch (const InputError& error) {
    fail("{}, line {}: {}", program_->origin, interpreter.line(), error.what());
  }
}

bool Template::mentions(std::string_view word) const { return program_->words.contains(word); }

}  // namespace rondo::jinja
