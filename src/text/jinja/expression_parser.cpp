#include "text/jinja/expression_parser.h"

#include <algorithm>

#include "base/error.h"
#include "base/report.h"

namespace quern::jinja {

using Type = Expression::Type;

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::next() {
  const Lexeme& taken = peek();
  ++at_;
  return taken;
}

bool ExpressionParser::sees(std::string_view spelling, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.type == Lexeme::Type::Symbol || lexeme.type == Lexeme::Type::Name) &&
         lexeme.spelling == spelling;
}

bool ExpressionParser::accept(std::string_view spelling) {
  if (!sees(spelling)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) unexpected(quote(spelling));
}

Value ExpressionParser::expect_name() {
  if (peek().type != Lexeme::Type::Name) unexpected("a name");
  return Text(next().spelling, kFromTemplate);
}

void ExpressionParser::refuse(std::string_view problem) const {
  fail("line {}: {}", peek().line, problem);
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  refuse(fmt::format("expected {}, but found {}", wanted,
                     peek().type == Lexeme::Type::End ? "the end" : quote(peek().spelling)));
}

void ExpressionParser::refuse_nesting() const {
  refuse(fmt::format("the limit of {} levels of nesting is exceeded", kMaxNesting));
}

Expression ExpressionParser::make(Type type, Value value) const {
  return {.type = type, .line = peek().line, .value = std::move(value)};
}

Expression ExpressionParser::wrap(Type type, Expression operand, Value value) const {
  Expression made = make(type, std::move(value));
  add_operand(made, std::move(operand));
  return made;
}

void ExpressionParser::add_operand(Expression& to, Expression operand) const {
  to.height = std::max(to.height, operand.height + 1);
  if (to.height > kMaxNesting) refuse_nesting();
  to.operands.push_back(std::move(operand));
}

Expression ExpressionParser::tuple_of(Rule element) {
  Expression first = (this->*element)();
  if (!sees(",")) return first;
  Expression tuple = wrap(Type::Tuple, std::move(first));
  while (accept(",") && !sees(")") && !sees("%}") && !sees("}}")) {
    add_operand(tuple, (this->*element)());
  }
  return tuple;
}

Expression ExpressionParser::target() {
  if (accept("(")) {
    Expression targets = nest([&] { return tuple_of(kTarget); });
    expect(")");
    return targets;
  }
  Expression variable = make(Type::Variable, expect_name());
  if (!accept(".")) return variable;
  return wrap(Type::Attribute, std::move(variable), expect_name());
}

Expression ExpressionParser::expression() {
  return nest([&] {
    Expression result = without_conditional();
    while (accept("if")) {
      Expression conditional = wrap(Type::Conditional, without_conditional());
      add_operand(conditional, std::move(result));
      add_operand(conditional, accept("else") ? expression() : Expression());
      result = std::move(conditional);
    }
    return result;
  });
}

Expression ExpressionParser::logical(Type type, std::string_view word, Rule operand) {
  Expression first = (this->*operand)();
  if (!sees(word)) return first;
  Expression all = wrap(type, std::move(first));
  while (accept(word)) add_operand(all, (this->*operand)());
  return all;
}

Expression ExpressionParser::chain(Type type, Operators operators, Rule operand) {
  Expression result = (this->*operand)();
  for (bool first = true;; first = false) {
    const auto* found =
        std::ranges::find_if(operators, [&](const auto& each) { return sees(each.first); });
    if (found == operators.end()) return result;
    if (first) result = wrap(type, std::move(result));
    next();
    if (found->second == Operator::NotIn) expect("in");
    result.operators.push_back(found->second);
    add_operand(result, (this->*operand)());
  }
}

Expression ExpressionParser::without_conditional() {
  return logical(Type::Or, "or", &ExpressionParser::conjunction);
}

Expression ExpressionParser::conjunction() {
  return logical(Type::And, "and", &ExpressionParser::negation);
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  return wrap(Type::Not, nest([&] { return negation(); }));
}

Expression ExpressionParser::comparison() {
  using enum Operator;
  return chain(Type::Comparison,
               {{"==", Equal},
                {"!=", NotEqual},
                {"<", Less},
                {"<=", LessEqual},
                {">", Greater},
                {">=", GreaterEqual},
                {"in", In},
                {"not", NotIn}},
               &ExpressionParser::sum);
}

Expression ExpressionParser::sum() {
  return chain(Type::Arithmetic, {{"+", Operator::Add}, {"-", Operator::Subtract}},
               &ExpressionParser::concatenation);
}

Expression ExpressionParser::concatenation() {
  return chain(Type::Arithmetic, {{"~", Operator::Join}}, &ExpressionParser::product);
}

Expression ExpressionParser::product() {
  using enum Operator;
  return chain(Type::Arithmetic,
               {{"*", Multiply}, {"/", Divide}, {"//", FloorDivide}, {"%", Modulo}},
               &ExpressionParser::power);
}

Expression ExpressionParser::power() {
  return chain(Type::Arithmetic, {{"**", Operator::Power}}, &ExpressionParser::filtered);
}

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (sees("|") || sees("is")) {
    result = next().spelling == "|" ? filter(std::move(result)) : test(std::move(result));
  }
  return result;
}

Expression ExpressionParser::signed_operand() {
  if (!sees("-") && !sees("+")) return postfixed();
  const bool negative = next().spelling == "-";
  Expression operand = nest([&] { return signed_operand(); });
  if (!negative) return operand;
  return wrap(Type::Negate, std::move(operand));
}

Expression ExpressionParser::postfixed() {
  Expression result = primary();
  while (true) {
    if (sees("(")) {
      result = with_arguments(wrap(Type::Call, std::move(result)));
    } else if (accept("[")) {
      result = subscript(std::move(result));
    } else if (!accept(".")) {
      return result;
    } else if (peek().type == Lexeme::Type::Number) {
      result = wrap(Type::Item, std::move(result));
      add_operand(result, primary());
    } else {
      result = wrap(Type::Attribute, std::move(result), expect_name());
    }
  }
}

Expression ExpressionParser::primary() {
  if (peek().type == Lexeme::Type::Name) return word();
  if (peek().type == Lexeme::Type::Number) return make(Type::Constant, next().number);
  if (peek().type == Lexeme::Type::String) {
    Text text;
    while (peek().type == Lexeme::Type::String) text.append(next().spelling, kFromTemplate);
    return make(Type::Constant, std::move(text));
  }
  if (accept("[")) return collection(Type::List, "]");
  if (accept("{")) return collection(Type::Dict, "}");
  if (!accept("(")) unexpected("an expression");
  Expression inside = sees(")") ? make(Type::Tuple) : tuple_of(kExpression);
  expect(")");
  return inside;
}

Expression ExpressionParser::word() {
  if (accept("true") || accept("True")) return make(Type::Constant, true);
  if (accept("false") || accept("False")) return make(Type::Constant, false);
  if (accept("none") || accept("None")) return make(Type::Constant, Value(Kind::None));
  if (sees("varargs") || sees("kwargs")) ++variadic_reads_;
  return make(Type::Variable, expect_name());
}

Expression ExpressionParser::collection(Type type, std::string_view closer) {
  Expression made = make(type);
  while (!accept(closer)) {
    add_operand(made, expression());
    if (type == Type::Dict) {
      expect(":");
      add_operand(made, expression());
    }
    if (!sees(closer)) expect(",");
  }
  return made;
}

Expression ExpressionParser::subscript(Expression object) {
  Expression made = wrap(Type::Item, std::move(object));
  add_operand(made, sees(":") ? Expression() : expression());
  if (sees(":")) made.type = Type::Slice;
  while (made.type == Type::Slice && made.operands.size() < 4) {
    const bool given = accept(":") && !sees(":") && !sees("]");
    add_operand(made, given ? expression() : Expression());
  }
  expect("]");
  return made;
}

Expression ExpressionParser::filter(Expression subject) {
  return with_arguments(wrap(Type::Filter, std::move(subject), expect_name()));
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression made = wrap(Type::Test, std::move(subject), expect_name());
  // One argument needs no brackets, as in `n is divisibleby 3`.
  const bool operand_follows = peek().type != Lexeme::Type::Symbol || sees("[") || sees("{");
  if (operand_follows && !sees("else") && !sees("or") && !sees("and") && !sees("if")) {
    add_operand(made, postfixed());
  } else {
    made = with_arguments(std::move(made));
  }
  if (!negated) return made;
  return wrap(Type::Not, std::move(made));
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!accept("(")) return call;
  while (!accept(")")) {
    if (sees("*") || sees("**")) {
      const Type type = next().spelling == "*" ? Type::Spread : Type::SpreadNamed;
      add_operand(call, wrap(type, expression()));
    } else if (sees("=", 1)) {
      const Value name = expect_name();
      next();
      add_operand(call, wrap(Type::Named, expression(), name));
    } else {
      add_operand(call, expression());
    }
    if (!sees(")")) expect(",");
  }
  return call;
}

}  // namespace quern::jinja
