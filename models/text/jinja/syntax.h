#pragma once

#include <string>
#include <vector>

#include "rondo/models/text/jinja/builtins.h"
#include "rondo/models/text/jinja/value.h"

namespace rondo::jinja {

struct Expression {
  /// Each comment lists the operands.
  enum class Kind {
    literal,
    variable,
    list,         // items
    tuple,        // items
    dict,         // key, value, key, value, ...
    attribute,    // subject
    item,         // subject, key
    slice,        // subject, start, stop, step
    call,         // function, arguments
    builtin,      // subject, arguments: a filter or a test
    named,        // the value of an argument that has a name, or * or **
    binary,       // left, right
    comparison,   // the first value, then a `binary` with one operand for each link of a chain
    logical_not,  // subject
    logical_and,  // left, right
    logical_or,   // left, right
    conditional,  // condition, value, other value
    capture,      // none: the text of the statement's body
  };

  Kind kind = Kind::literal;
  /// Of the variable, attribute, builtin, argument or operator.
  std::string name;
  std::vector<Expression> operands;
  /// A literal, or an attribute's name as a key.
  Value value;
  Builtin builtin = nullptr;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  /// Each comment lists the expressions, then the blocks.
  enum class Kind {
    output,  // value; the body that it captures, for {% filter %}
    branch,  // conditions; a block for each, and perhaps one for `else`
    loop,    // target, items, perhaps a condition; body, `else`
    assign,  // target, value; the body that it captures, if any
    macro,   // its name, then a `named` default for each parameter; body
    scope,   // none; body
    break_loop,
    continue_loop,
  };

  Kind kind = Kind::output;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace rondo::jinja
