#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace quern::jinja {

/// The most levels of blocks and brackets, and of operations in one expression.
constexpr int kMaxNesting = 64;

/// Reads expressions from lexemes, with Jinja's precedence. The parser of statements builds on it.
class ExpressionParser {
 protected:
  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& next();
  /// Whether a symbol or a name comes next.
  bool sees(std::string_view spelling, size_t ahead = 0) const;
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  Value expect_name();
  [[noreturn]] void refuse(std::string_view problem) const;
  [[noreturn]] void unexpected(std::string_view wanted) const;

  /// Calls `parse` one level deeper.
  template <typename Parse>
  auto nest(const Parse& parse) {
    if (++depth_ > kMaxNesting) refuse_nesting();
    auto result = parse();
    --depth_;
    return result;
  }

  Expression make(Expression::Type type, Value value = {}) const;
  Expression wrap(Expression::Type type, Expression operand, Value value = {}) const;
  void add_operand(Expression& to, Expression operand) const;

  using Rule = Expression (ExpressionParser::*)();
  /// One `element`, or a tuple of them if there are commas.
  Expression tuple_of(Rule element);
  Expression expression();
  Expression without_conditional();
  /// A variable, a namespace's attribute, or a tuple of targets in brackets.
  Expression target();
  Expression filter(Expression subject);

  /// How often `varargs` or `kwargs` was read so far.
  int variadic_reads() const { return variadic_reads_; }

  static constexpr Rule kExpression = &ExpressionParser::expression;
  static constexpr Rule kWithoutConditional = &ExpressionParser::without_conditional;
  static constexpr Rule kTarget = &ExpressionParser::target;

 private:
  using Operators = std::initializer_list<std::pair<std::string_view, Operator>>;

  [[noreturn]] void refuse_nesting() const;
  Expression logical(Expression::Type type, std::string_view word, Rule operand);
  Expression chain(Expression::Type type, Operators operators, Rule operand);
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_operand();
  Expression postfixed();
  Expression primary();
  Expression word();
  Expression collection(Expression::Type type, std::string_view closer);
  Expression subscript(Expression object);
  Expression test(Expression subject);
  Expression with_arguments(Expression call);

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
  int variadic_reads_ = 0;
};

}  // namespace quern::jinja
