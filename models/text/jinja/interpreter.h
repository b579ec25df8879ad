#pragma once

#include <cstdint>
#include <ctime>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/models/text/jinja/syntax.h"
#include "rondo/models/text/jinja/template.h"

namespace rondo::jinja {

/// One rendering. Statements are in interpreter.cpp, and expressions in evaluate.cpp.
class Interpreter {
 public:
  Interpreter(const Variables& variables, std::time_t now);
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;

  /// Call it once.
  Rendering run(const Block& body);
  /// Of the latest statement.
  int line() const { return line_; }

 private:
  enum class Flow { next, break_loop, continue_loop };

  /// The template, a macro's call and each pass of a loop have one; `if` has none.
  struct Scope {
    std::shared_ptr<Scope> outer;
    std::map<std::string_view, Value> variables;
  };

  /// Counts a step of work, and one level of recursion while it lives.
  class Step {
   public:
    explicit Step(Interpreter& interpreter);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { --interpreter_.depth_; }

   private:
    Interpreter& interpreter_;
  };

  /// Counts work that reads or makes so many bytes, which bounds both time and memory.
  void charge(std::size_t bytes);
  Value own(std::unique_ptr<Object> object);
  Value function(std::function<Value(const Arguments&)> body);
  /// Returns the scope to go back to. An error ends the rendering, so it need restore nothing.
  std::shared_ptr<Scope> enter_scope(std::shared_ptr<Scope> outer);

  Flow execute(const Block& block);
  Flow execute(const Statement& statement);
  void execute_scoped(const Block& block);
  void execute_loop(const Statement& statement);
  Value call_macro(const Statement& macro, std::shared_ptr<Scope> outer, const Arguments& given);
  std::string capture(const Block& block);
  /// Evaluates the last expression of an `output` or an `assign`.
  Value value_of(const Statement& statement);
  void assign(const Expression& target, const Value& value);

  Value evaluate(const Expression& expression);
  Value look_up(std::string_view name) const;
  Value evaluate_collection(const Expression& expression);
  Value evaluate_access(const Expression& expression);
  Value evaluate_call(const Expression& expression);
  Value evaluate_comparison(const Expression& expression);
  Arguments evaluate_arguments(const Expression& call);
  Value apply(Builtin builtin, const Value& subject, const Expression& call);

  std::vector<std::unique_ptr<Object>> objects_;
  std::shared_ptr<Scope> scope_;
  Rendering rendering_;
  /// The rendering's text, or that of the innermost capture.
  std::string* out_ = &rendering_.text;
  /// What an expression of kind `capture` stands for.
  Value captured_;
  std::size_t work_left_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace rondo::jinja
