// Python's operators, with Jinja's rules for what is missing.
#pragma once

#include "text/jinja/value.h"

namespace quern::jinja {

enum class Operator : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
  Power,
  Join,  ///< `~`
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Greater,
  GreaterEqual,
  In,
  NotIn,
};

Value apply(Operator op, Value left, const Value& right);

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

/// `items` in the order of their `keys`. Those with equal keys keep their order.
Values sort_by(const Values& items, const Values& keys, bool reverse = false);

/// A number's whole part.
Value truncate(const Value& number);

}  // namespace quern::jinja
