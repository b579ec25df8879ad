#include "rondo/models/text/jinja/interpreter.h"

#include <algorithm>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/models/text/jinja/objects.h"
#include "rondo/models/text/jinja/print.h"

namespace rondo::jinja {
namespace {

constexpr int kMaxDepth = 500;
// Thirty million steps, and more for a large input, which a template may fairly read many times.
constexpr std::size_t kBaseWork = 30'000'000 * kValueBytes;
constexpr std::size_t kWorkPerInputByte = 64;
// About what an object, or a record of a pass, keeps until the rendering ends.
constexpr std::size_t kObjectBytes = 256;

}  // namespace

Interpreter::Step::Step(Interpreter& interpreter) : interpreter_(interpreter) {
  interpreter_.charge(kValueBytes);
  RONDO_CHECK(++interpreter_.depth_ <= kMaxDepth, "the template recurses over {} deep", kMaxDepth);
}

Interpreter::Interpreter(const Variables& variables, std::time_t now)
    : scope_(std::make_shared<Scope>()), work_left_(kBaseWork) {
  auto& globals = scope_->variables;
  globals["range"] = function(make_range);
  globals["dict"] = function(make_dict);
  globals["raise_exception"] = function(raise_exception);
  globals["strftime_now"] =
      function([now](const Arguments& arguments) { return format_time(now, arguments); });
  globals["namespace"] = function([this](const Arguments& arguments) {
    return own(std::make_unique<Namespace>(make_dict(arguments).entries()));
  });
  for (const auto& [name, value] : variables) {
    globals[name] = value;
    work_left_ += kWorkPerInputByte * value.bytes();
  }
}

Rendering Interpreter::run(const Block& body) {
  execute(body);
  return std::move(rendering_);
}

void Interpreter::charge(std::size_t bytes) {
  RONDO_CHECK(bytes <= work_left_, "the template is over the limit of work for one rendering");
  work_left_ -= bytes;
}

Value Interpreter::own(std::unique_ptr<Object> object) {
  charge(kObjectBytes);
  return Value(objects_.emplace_back(std::move(object)).get());
}

Value Interpreter::function(std::function<Value(const Arguments&)> body) {
  return own(std::make_unique<Function>(std::move(body)));
}

std::shared_ptr<Interpreter::Scope> Interpreter::enter_scope(std::shared_ptr<Scope> outer) {
  charge(kValueBytes);
  return std::exchange(scope_, std::make_shared<Scope>(Scope{.outer = std::move(outer)}));
}

Interpreter::Flow Interpreter::execute(const Block& block) {
  for (const Statement& statement : block) {
    if (const Flow flow = execute(statement); flow != Flow::next) return flow;
  }
  return Flow::next;
}

Interpreter::Flow Interpreter::execute(const Statement& statement) {
  line_ = statement.line;
  const Step step(*this);
  switch (statement.kind) {
    case Statement::Kind::output: {
      const std::string text = to_text(value_of(statement));
      charge(text.size());
      check_size(out_->size() + text.size());
      *out_ += text;
      break;
    }
    case Statement::Kind::branch:
      for (std::size_t i = 0; i < statement.blocks.size(); ++i) {
        if (i == statement.expressions.size() || evaluate(statement.expressions[i]).truthy()) {
          return execute(statement.blocks[i]);
        }
      }
      break;
    case Statement::Kind::loop:
      execute_loop(statement);
      break;
    case Statement::Kind::assign:
      assign(statement.expressions[0], value_of(statement));
      break;
    case Statement::Kind::macro:
      assign(statement.expressions[0],
             function([this, &statement, outer = scope_](const Arguments& given) {
               return call_macro(statement, outer, given);
             }));
      break;
    case Statement::Kind::scope:
      execute_scoped(statement.blocks[0]);
      break;
    case Statement::Kind::break_loop:
      return Flow::break_loop;
    case Statement::Kind::continue_loop:
      return Flow::continue_loop;
  }
  return Flow::next;
}

void Interpreter::execute_scoped(const Block& block) {
  auto previous = enter_scope(scope_);
  execute(block);
  scope_ = std::move(previous);
}

void Interpreter::execute_loop(const Statement& statement) {
  const Expression& target = statement.expressions[0];
  Items items = evaluate(statement.expressions[1]).iterate();
  charge(items.size() * kValueBytes);
  if (statement.expressions.size() > 2) {
    auto previous = enter_scope(scope_);
    std::erase_if(items, [&](const Value& item) {
      assign(target, item);
      return !evaluate(statement.expressions[2]).truthy();
    });
    scope_ = std::move(previous);
  }
  const Value variable = own(std::make_unique<Loop>(std::move(items)));
  auto& loop = static_cast<Loop&>(*variable.object());
  // Jinja runs `else` unless some pass reached the end of the body.
  bool completed_a_pass = false;
  for (std::size_t i = 0; i < loop.size(); ++i) {
    const Value& item = loop.move_to(i);
    auto previous = enter_scope(scope_);
    scope_->variables["loop"] = variable;
    assign(target, item);
    const std::size_t begin = out_->size();
    const Flow flow = execute(statement.blocks[0]);
    scope_ = std::move(previous);
    if (item.is_dict() && out_ == &rendering_.text && out_->size() > begin) {
      charge(kObjectBytes);
      rendering_.passes.push_back({item, begin, out_->size()});
    }
    completed_a_pass |= flow == Flow::next;
    if (flow == Flow::break_loop) break;
  }
  if (!completed_a_pass) execute_scoped(statement.blocks[1]);
}

Value Interpreter::call_macro(const Statement& macro, std::shared_ptr<Scope> outer,
                              const Arguments& given) {
  const std::string& name = macro.expressions[0].name;
  const std::size_t count = macro.expressions.size() - 1;
  RONDO_CHECK(given.positional.size() <= count, "macro '{}' takes not more than {} argument(s)",
              name, count);
  auto previous = enter_scope(std::move(outer));
  std::size_t named_used = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const Expression& parameter = macro.expressions[i + 1];
    const auto named = std::find_if(given.named.begin(), given.named.end(),
                                    [&](const auto& pair) { return pair.first == parameter.name; });
    if (i < given.positional.size()) {
      scope_->variables[parameter.name] = given.positional[i];
    } else if (named != given.named.end()) {
      scope_->variables[parameter.name] = named->second;
      ++named_used;
    } else {
      scope_->variables[parameter.name] = evaluate(parameter.operands[0]);
    }
  }
  RONDO_CHECK(named_used == given.named.size(), "macro '{}' got an unexpected argument", name);
  Value text = capture(macro.blocks[0]);
  scope_ = std::move(previous);
  return text;
}

std::string Interpreter::capture(const Block& block) {
  std::string text;
  std::string* const out = std::exchange(out_, &text);
  const int line = line_;
  execute_scoped(block);
  out_ = out;
  line_ = line;
  return text;
}

Value Interpreter::value_of(const Statement& statement) {
  // The capture is the leftmost operand, so it is read before anything can replace it.
  if (!statement.blocks.empty()) captured_ = capture(statement.blocks[0]);
  return evaluate(statement.expressions.back());
}

void Interpreter::assign(const Expression& target, const Value& value) {
  if (target.kind == Expression::Kind::variable) {
    scope_->variables[target.name] = value;
  } else if (target.kind == Expression::Kind::attribute) {
    Object* object = evaluate(target.operands[0]).object();
    RONDO_CHECK(object != nullptr, "cannot assign attribute on non-namespace object");
    object->set_attribute(target.name, value);
  } else {
    const Items items = value.iterate();
    charge(items.size() * kValueBytes);
    RONDO_CHECK(items.size() == target.operands.size(), "cannot unpack {} values into {} names",
                items.size(), target.operands.size());
    for (std::size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i]);
  }
}

}  // namespace rondo::jinja
