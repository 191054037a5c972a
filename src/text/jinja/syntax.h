// A parsed template.
#pragma once

#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace quern::jinja {

struct Expression {
  /// With the meaning of `value` and of `operands`.
  enum class Type : uint8_t {
    Constant,     ///< the value, which is undefined where a part was left out
    Variable,     ///< a name
    Attribute,    ///< a name; the object
    Item,         ///< object, key
    Slice,        ///< object, start, stop, step
    Call,         ///< function, arguments
    Filter,       ///< a name; subject, arguments
    Test,         ///< a name; subject, arguments
    Named,        ///< an argument's name; its value
    Spread,       ///< the list after `*` in a call
    SpreadNamed,  ///< the mapping after `**` in a call
    Not,
    Negate,
    And,
    Or,
    Arithmetic,   ///< `operators` stand between the operands, and apply from the left
    Comparison,   ///< the same, chained as in `a < b < c`
    Conditional,  ///< condition, then, else
    List,
    Tuple,
    Dict,      ///< keys and values in turn
    Captured,  ///< the text of a block, as the subject of its filters
  };

  Type type = Type::Constant;
  int line = 0;
  int height = 1;
  Value value;
  std::vector<Expression> operands;
  std::vector<Operator> operators;
};

using Body = std::vector<Statement>;

struct Statement {
  /// With the meaning of `expressions` and of `bodies`.
  enum class Type : uint8_t {
    Print,  ///< the value; perhaps a body to capture for it
    If,     ///< conditions; a body for each, and perhaps one for `else`
    For,    ///< target, list, condition; the body, and one for `else`
    Set,    ///< target, value; perhaps a body to capture for it
    With,   ///< targets and values in turn; the body
    Macro,  ///< `Named` parameters with their defaults; the body
    Call,   ///< the call; a body of one macro, which is its `caller`
    Break,
    Continue,
  };

  Type type = Type::Print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
  Value name;              ///< of a macro
  bool recursive = false;  ///< a loop that may call itself
  bool variadic = false;   ///< a macro that reads `varargs` or `kwargs`
};

}  // namespace quern::jinja
