#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace treadle::jinja {

struct Expression {
  /// Each comment lists the operands.
  enum class Kind {
    constant,     // none; `value` is the constant
    variable,     // none; `value` is the name
    list,         // the items
    tuple,        // the items
    dict,         // key, value, key, value, ...
    attribute,    // the object; `value` is the name
    item,         // the object, the key
    slice,        // the object, start, stop, step
    call,         // the function, then arguments
    filter,       // the input, then arguments; `value` is the name
    test,         // the input, then arguments; `value` is the name
    keyword,      // the argument of a call, or the default of a parameter; `value` is the name
    arithmetic,   // left, right; one of `operators`
    comparison,   // a < b <= c, with `operators` between them
    negation,     // the operand
    conjunction,  // left, right
    disjunction,  // left, right
    conditional,  // the condition, then, else
    captured,     // none; it is the output of the enclosing statement's body
  };

  Kind kind = Kind::constant;
  int line = 0;
  Value value;
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  /// Of the tree below it.
  int height = 0;
};

struct Statement;
using Body = std::vector<Statement>;

struct Statement {
  /// Each comment lists the expressions, then the bodies.
  enum class Kind {
    output,     // the value; the body that it captures, if any
    assign,     // the target, the value; the body that it captures, if any
    branch,     // the conditions; a body for each, and maybe one for else
    loop,       // the target, the items, the filter; the body, the else body
    macro,      // the name, the parameters; the body
    call,       // the call, the parameters of `caller`; its body
    scope,      // target, value, target, value, ...; the body
    exit_loop,  // break
    next_item,  // continue
  };

  Kind kind = Kind::output;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
  /// The result of `is_search_loop`.
  bool is_search = false;
};

/// Throws Error, with the line, if the source is not a template.
Body parse(std::string_view source);

}  // namespace treadle::jinja
