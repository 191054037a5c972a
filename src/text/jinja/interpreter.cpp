#include "text/jinja/interpreter.h"

#include <span>
#include <utility>

#include "base/error.h"
#include "base/report.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

namespace quern::jinja {
namespace {

enum class Flow { Next, Break, Continue };

Value inner_scope(const Value& parent) {
  Value scope(Kind::Dict);
  scope.collection().owner = parent;
  return scope;
}

Value look_up(const Value& name, const Value& scope) {
  for (const Value* at = &scope; at->defined(); at = &at->collection().owner) {
    if (const Value* found = at->collection().find(name)) return *found;
  }
  const Builtin* global = find_global(name.view());
  return global != nullptr ? bind_function(*global) : Value::undefined(name);
}

// A macro, or a recursive loop, that can run `statement` inside `scope` later.
void close_over(const Value& function, const Statement& statement, const Value& scope) {
  scope.edit(function);
  function.collection().statement = &statement;
  function.collection().owner = scope;
}

Value make_macro(const Statement& statement, const Value& scope) {
  Value macro(Kind::Function);
  close_over(macro, statement, scope);
  return macro;
}

void assign(const Expression& target, const Value& value, const Value& scope) {
  Sandbox::spend();
  if (target.type == Expression::Type::Variable) return scope.collection().set(target.value, value);
  if (target.type == Expression::Type::Attribute) {
    const Value object = look_up(target.operands[0].value, scope);
    if (!object.is(Kind::Namespace)) object.fail_as("a namespace");
    return object.edit(value).set(target.value, value);
  }
  const Value parts = to_list(value);
  require(parts.items().size() == target.operands.size(), "cannot unpack {} values into {} names",
          parts.items().size(), target.operands.size());
  for (size_t i = 0; i < target.operands.size(); ++i) {
    assign(target.operands[i], parts.items()[i], scope);
  }
}

void add_named(Arguments& arguments, const Value& name, const Value& value) {
  if (!arguments.named.defined()) arguments.named = Value(Kind::Dict);
  arguments.named.collection().set(name, value);
}

class Interpreter {
 public:
  int line() const { return line_; }

  Text capture(const Body& body, const Value& scope) {
    Text out;
    run(body, scope, out);
    return out;
  }

 private:
  Flow run(const Body& body, const Value& scope, Text& out) {
    const Nested nested;
    for (const Statement& statement : body) {
      if (const Flow flow = run(statement, scope, out); flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  Flow run(const Statement& statement, const Value& scope, Text& out) {
    using enum Statement::Type;
    line_ = statement.line;
    Sandbox::spend();
    switch (statement.type) {
      case Print: print(value_of(statement, scope), out); break;
      case Set: assign(statement.expressions[0], value_of(statement, scope), scope); break;
      case If: return run_if(statement, scope, out);
      case For: return run_for(statement, evaluate(statement.expressions[1], scope), 0, scope, out);
      case With: return run_with(statement, scope, out);
      case Macro: scope.collection().set(statement.name, make_macro(statement, scope)); break;
      case Call:
        print(call(statement.expressions[0], scope, make_macro(statement.bodies[0][0], scope)),
              out);
        break;
      case Break: return Flow::Break;
      case Continue: return Flow::Continue;
    }
    return Flow::Next;
  }

  // What a statement prints or sets.
  Value value_of(const Statement& statement, const Value& scope) {
    if (!statement.bodies.empty()) captured_ = capture(statement.bodies[0], inner_scope(scope));
    return evaluate(statement.expressions.back(), scope);
  }

  Flow run_if(const Statement& statement, const Value& scope, Text& out) {
    for (size_t i = 0; i < statement.bodies.size(); ++i) {
      if (i == statement.expressions.size() || evaluate(statement.expressions[i], scope).truthy()) {
        return run(statement.bodies[i], scope, out);
      }
    }
    return Flow::Next;
  }

  Flow run_with(const Statement& statement, const Value& scope, Text& out) {
    const Value inner = inner_scope(scope);
    for (size_t i = 0; i < statement.expressions.size(); i += 2) {
      assign(statement.expressions[i], evaluate(statement.expressions[i + 1], scope), inner);
    }
    return run(statement.bodies[0], inner, out);
  }

  // The elements of `subject` that pass the loop's condition.
  Value loop_list(const Statement& statement, const Value& subject, const Value& inner) {
    // Templates made for tools loop over `tools` unguarded, and transformers sets it to None.
    Value list = to_list(subject.given() ? subject : Value());
    if (statement.expressions.size() < 3) return list;
    Values kept = list.items();
    std::erase_if(kept, [&](const Value& each) {
      assign(statement.expressions[0], each, inner);
      return !evaluate(statement.expressions[2], inner).truthy();
    });
    return Value(Kind::List, std::move(kept));
  }

  Flow run_for(const Statement& statement, const Value& subject, int64_t depth, const Value& scope,
               Text& out) {
    const Value inner = inner_scope(scope);
    const Value list = loop_list(statement, subject, inner);
    if (list.items().empty() && statement.bodies.size() > 1) {
      return run(statement.bodies[1], inner_scope(scope), out);
    }
    const Value loop(Kind::Loop, {list, depth});
    if (statement.recursive) close_over(loop, statement, scope);
    // By index, because the body may change the list.
    for (int64_t i = 0; i < std::ssize(list.items()); ++i) {
      loop.collection().position = i;
      inner.collection().clear();
      inner.collection().set(loop_name_, loop);
      assign(statement.expressions[0], list.items()[i], inner);
      if (run(statement.bodies[0], inner, out) == Flow::Break) break;
    }
    return Flow::Next;
  }

  Value evaluate(const Expression& expression, const Value& scope) {
    using enum Expression::Type;
    const Nested nested;
    if (expression.line > 0) line_ = expression.line;
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.type) {
      case Constant: return expression.value;
      case Variable: return look_up(expression.value, scope);
      case Attribute: return attribute(operand(0), expression.value);
      case Item:
      case Slice: return subscript(expression, scope);
      case Call: return call(expression, scope, {});
      case Filter: return apply_builtin(filter_named(expression.value.view()), expression, scope);
      case Test: return apply_builtin(test_named(expression.value.view()), expression, scope);
      case Named:
      case Spread:
      case SpreadNamed: return operand(0);
      case Not: return !operand(0).truthy();
      case Negate: return negate(operand(0));
      case And:
      case Or: return logical(expression, scope);
      case Arithmetic:
      case Comparison: return chain(expression, scope);
      case Conditional: return operand(operand(0).truthy() ? 1 : 2);
      case List: return Value(Kind::List, evaluate_all(expression, scope));
      case Tuple: return Value(Kind::Tuple, evaluate_all(expression, scope));
      case Dict: return dict(evaluate_all(expression, scope));
      case Captured: return std::exchange(captured_, {});
    }
    return {};
  }

  Values evaluate_all(const Expression& expression, const Value& scope) {
    Values values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands)
      values.push_back(evaluate(operand, scope));
    return values;
  }

  static Value negate(const Value& number) {
    return number.is_whole() ? apply(Operator::Subtract, 0, number) : -number.real();
  }

  static Value dict(const Values& entries) {
    Value made(Kind::Dict);
    for (size_t i = 0; i < entries.size(); i += 2)
      made.collection().set(entries[i], entries[i + 1]);
    return made;
  }

  Value subscript(const Expression& expression, const Value& scope) {
    const Values parts = evaluate_all(expression, scope);
    return parts.size() == 2 ? item(parts[0], parts[1])
                             : slice(parts[0], parts[1], parts[2], parts[3]);
  }

  Value logical(const Expression& expression, const Value& scope) {
    Value result;
    for (const Expression& operand : expression.operands) {
      result = evaluate(operand, scope);
      if (result.truthy() == (expression.type == Expression::Type::Or)) break;
    }
    return result;
  }

  Value chain(const Expression& expression, const Value& scope) {
    const bool compares = expression.type == Expression::Type::Comparison;
    Value left = evaluate(expression.operands[0], scope);
    for (size_t i = 0; i < expression.operators.size(); ++i) {
      const Value right = evaluate(expression.operands[i + 1], scope);
      left = apply(expression.operators[i], std::move(left), right);
      if (compares && !left.truthy()) break;
      if (compares && i + 1 < expression.operators.size()) left = right;
    }
    return left;
  }

  Arguments arguments_of(const Expression& call, const Value& scope) {
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      const Value value = evaluate(argument, scope);
      if (argument.type == Expression::Type::Named) {
        add_named(arguments, argument.value, value);
      } else if (argument.type == Expression::Type::SpreadNamed) {
        for (const Value& pair : pairs(value))
          add_named(arguments, pair.items()[0], pair.items()[1]);
      } else if (argument.type == Expression::Type::Spread) {
        const Value list = to_list(value);
        for (const Value& each : list.items()) arguments.positional.push_back(each);
      } else {
        arguments.positional.push_back(value);
      }
    }
    return arguments;
  }

  Value apply_builtin(const Builtin& builtin, const Expression& expression, const Value& scope) {
    const Value subject = evaluate(expression.operands[0], scope);
    return builtin(subject, arguments_of(expression, scope));
  }

  Value call(const Expression& expression, const Value& scope, const Value& caller) {
    const Value function = evaluate(expression.operands[0], scope);
    const bool recurses = function.is(Kind::Loop) && function.collection().statement != nullptr;
    if (!function.is(Kind::Function) && !recurses) function.fail_as("a function or a method");
    const Arguments arguments = arguments_of(expression, scope);
    const Collection& callee = function.collection();
    if (callee.builtin != nullptr) return (*callee.builtin)(callee.owner, arguments);
    const int line = line_;
    Text out;
    if (recurses) {
      run_for(*callee.statement, arguments.single("iterable"), callee.items[1].integer() + 1,
              callee.owner, out);
    } else {
      run(callee.statement->bodies[0], macro_scope(callee, arguments, caller), out);
    }
    line_ = line;
    return out;
  }

  Value macro_scope(const Collection& macro, const Arguments& arguments, const Value& caller) {
    const Statement& statement = *macro.statement;
    const Values& positional = arguments.positional;
    Value scope = inner_scope(macro.owner);
    size_t used = 0;
    for (const Expression& parameter : statement.expressions) {
      const Value* given = used < positional.size() ? &positional[used++] : nullptr;
      const bool named = given == nullptr && arguments.named.defined();
      if (named) given = arguments.named.collection().find(parameter.value);
      scope.collection().set(parameter.value,
                             given != nullptr ? *given : evaluate(parameter, scope));
      if (named) arguments.named.collection().erase(parameter.value);
    }
    if (caller.defined()) scope.collection().set("caller", caller);
    if (statement.variadic) {
      scope.collection().set("varargs",
                             Value(Kind::Tuple, {positional.begin() + used, positional.end()}));
      scope.collection().set("kwargs",
                             arguments.named.defined() ? arguments.named : Value(Kind::Dict));
    } else if (used < positional.size() || arguments.named.truthy()) {
      fail("the macro {} is given an argument that it does not take", quote(statement.name.view()));
    }
    return scope;
  }

  Value loop_name_ = "loop";
  Value captured_;
  int line_ = 1;
};

}  // namespace

Text render(const Body& body, const Value& variables) {
  Interpreter interpreter;
  try {
    return interpreter.capture(body, inner_scope(variables));
  } catch (const Error& error) {
    fail("line {}: {}", interpreter.line(), error.what());
  }
}

}  // namespace quern::jinja
