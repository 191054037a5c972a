#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <set>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/format.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace quern::jinja {
namespace {

void check_overflow(bool overflowed) { require(!overflowed, "an integer outgrows 64 bits"); }

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) check_overflow(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) check_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (op) {
    case Operator::Add: check_overflow(__builtin_add_overflow(a, b, &result)); return result;
    case Operator::Subtract: check_overflow(__builtin_sub_overflow(a, b, &result)); return result;
    case Operator::Multiply: check_overflow(__builtin_mul_overflow(a, b, &result)); return result;
    case Operator::Power: return integer_power(a, b);
    default: break;
  }
  check_overflow(a == INT64_MIN && b == -1);
  const bool round_down = a % b != 0 && (a < 0) != (b < 0);
  if (op == Operator::Modulo) return a % b + (round_down ? b : 0);
  return a / b - (round_down ? 1 : 0);
}

double real_arithmetic(Operator op, double a, double b) {
  switch (op) {
    case Operator::Add: return a + b;
    case Operator::Subtract: return a - b;
    case Operator::Multiply: return a * b;
    case Operator::Divide: return a / b;
    case Operator::Power: return std::pow(a, b);
    default: break;
  }
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == Operator::Modulo ? std::copysign(rest, b) : std::round((a - rest) / b);
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const double a = left.real();
  const double b = right.real();
  const bool divides =
      op == Operator::Divide || op == Operator::FloorDivide || op == Operator::Modulo;
  require(!divides || b != 0, "division by zero");
  const bool whole = left.is_whole() && right.is_whole() && op != Operator::Divide &&
                     (op != Operator::Power || b >= 0);
  if (whole) return integer_arithmetic(op, left.integer(), right.integer());
  return real_arithmetic(op, a, b);
}

void extend(Values& items, const Values& more) {
  Sandbox::spend(std::ssize(more));
  items.insert(items.end(), more.begin(), more.end());
}

Value add(Value left, const Value& right) {
  if (left.is(Kind::String)) {
    Text sum = std::move(left).take_text();
    sum.append(right.text());
    return sum;
  }
  if (!left.is_list()) return arithmetic(Operator::Add, left, right);
  if (!right.is_list()) right.fail_as("a list");
  Values sum;
  sum.reserve(left.items().size() + right.items().size());
  extend(sum, left.items());
  extend(sum, right.items());
  return Value(left.kind(), std::move(sum));
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_whole() && !right.is_number()) return multiply(right, left);
  if (left.is(Kind::String)) return repeat(left.text(), right.integer());
  if (!left.is_list()) return arithmetic(Operator::Multiply, left, right);
  Values product;
  for (int64_t times = right.integer(); times > 0 && !left.items().empty(); --times) {
    extend(product, left.items());
  }
  return Value(left.kind(), std::move(product));
}

std::partial_ordering compare(const Value& left, const Value& right) {
  const Nested nested;
  if (left.is_whole() && right.is_whole()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.real() <=> right.real();
  if (left.is(Kind::String) && right.is(Kind::String)) {
    Sandbox::spend_bytes(std::min(left.view().size(), right.view().size()));
    return left.view() <=> right.view();
  }
  if (!left.is_list() || left.kind() != right.kind()) {
    fail("cannot order {} and {}", left.describe(), right.describe());
  }
  const auto [a, b] = std::ranges::mismatch(left.items(), right.items(), equal);
  if (a != left.items().end() && b != right.items().end()) return compare(*a, *b);
  return left.items().size() <=> right.items().size();
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::String)) return !find_matches(container.view(), item.view(), 1).empty();
  if (container.is(Kind::Dict)) return container.collection().find(item) != nullptr;
  const Value list = to_list(container);
  return std::ranges::any_of(list.items(), [&](const Value& each) { return equal(each, item); });
}

}  // namespace

Value apply(Operator op, Value left, const Value& right) {
  switch (op) {
    case Operator::Add: return add(std::move(left), right);
    case Operator::Join:
      return add(left.is(Kind::String) ? std::move(left) : to_string(left), to_string(right));
    case Operator::Multiply: return multiply(left, right);
    case Operator::Modulo:
      return left.is(Kind::String) ? format_percent(left.text(), right)
                                   : arithmetic(op, left, right);
    case Operator::Equal: return equal(left, right);
    case Operator::NotEqual: return !equal(left, right);
    case Operator::Less: return std::is_lt(compare(left, right));
    case Operator::LessEqual: return std::is_lteq(compare(left, right));
    case Operator::Greater: return std::is_gt(compare(left, right));
    case Operator::GreaterEqual: return std::is_gteq(compare(left, right));
    case Operator::In: return contains(right, left);
    case Operator::NotIn: return !contains(right, left);
    default: return arithmetic(op, left, right);
  }
}

bool equal(const Value& left, const Value& right) {
  const Nested nested;
  if (left.is_number() && right.is_number()) return std::is_eq(compare(left, right));
  if (left.kind() != right.kind()) return false;
  if (!left.given() || left.same_object(right)) return true;
  if (left.is(Kind::String)) {
    return left.view().size() == right.view().size() && std::is_eq(compare(left, right));
  }
  if (left.is_list()) return std::ranges::equal(left.items(), right.items(), equal);
  if (!left.is(Kind::Dict) || left.items().size() != right.items().size()) return false;
  for (size_t i = 0; i < left.items().size(); ++i) {
    const Value* other = right.collection().find(left.collection().keys[i]);
    if (other == nullptr || !equal(left.items()[i], *other)) return false;
  }
  return true;
}

bool less(const Value& left, const Value& right) { return std::is_lt(compare(left, right)); }

Values sort_by(const Values& items, const Values& keys, bool reverse) {
  const auto before = [&](size_t a, size_t b) {
    return reverse ? less(keys[b], keys[a]) : less(keys[a], keys[b]);
  };
  // A tree, unlike std::sort, is stable, and safe where NaNs make the order inconsistent.
  std::multiset<size_t, decltype(before), Metered<size_t>> order(before);
  for (size_t i = 0; i < items.size(); ++i) order.insert(i);
  Values sorted;
  for (const size_t i : order) sorted.push_back(items[i]);
  return sorted;
}

Value truncate(const Value& number) {
  if (number.is_whole()) return number.integer();
  check_overflow(!(std::abs(number.real()) < 0x1p63));
  return static_cast<int64_t>(number.real());
}

}  // namespace quern::jinja
