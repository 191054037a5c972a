// What may follow `is`.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace quern::jinja {
namespace {

template <Kind... Kinds>
bool is_any(const Value& self) {
  return (self.is(Kinds) || ...);
}

bool is_sequence(const Value& self) {
  return is_any<Kind::Undefined, Kind::String, Kind::List, Kind::Tuple, Kind::Dict>(self);
}

template <Operator Op>
Value compares(const Value& self, const Arguments& arguments) {
  return apply(Op, self, arguments.single("other"));
}

Value divisible_by(const Value& self, const Arguments& arguments) {
  return equal(apply(Operator::Modulo, self, arguments.single("num")), 0);
}

Value same_as(const Value& self, const Arguments& arguments) {
  const Value other = arguments.single("other");
  if (self.is_collection()) return self.same_object(other);
  return self.kind() == other.kind() && equal(self, other);
}

bool holds(const Value& self, std::string_view method) {
  return (*find_string_method(method))(to_string(self), {}).truthy();
}

constexpr auto kTests = std::to_array<Builtin>({
    {"defined", [](const Value& self) { return self.defined(); }},
    {"undefined", is_any<Kind::Undefined>},
    {"none", is_any<Kind::None>},
    {"string", is_any<Kind::String>},
    {"mapping", is_any<Kind::Dict>},
    {"sequence", is_sequence},
    {"iterable", [](const Value& self) { return is_sequence(self) || self.is_list(); }},
    {"boolean", is_any<Kind::Bool>},
    {"true", [](const Value& self) { return self.is(Kind::Bool) && self.truthy(); }},
    {"false", [](const Value& self) { return self.is(Kind::Bool) && !self.truthy(); }},
    {"integer", is_any<Kind::Integer>},
    {"float", is_any<Kind::Float>},
    {"number", [](const Value& self) { return self.is_number(); }},
    {"callable", is_any<Kind::Undefined, Kind::Function, Kind::Loop>},
    {"odd", [](const Value& self) { return equal(apply(Operator::Modulo, self, 2), 1); }},
    {"even", [](const Value& self) { return equal(apply(Operator::Modulo, self, 2), 0); }},
    {"divisibleby", divisible_by},
    {"lower", [](const Value& self) { return holds(self, "islower"); }},
    {"upper", [](const Value& self) { return holds(self, "isupper"); }},
    {"sameas", same_as},
    {"in", compares<Operator::In>},
    {"equalto", compares<Operator::Equal>},
    {"eq", compares<Operator::Equal>},
    {"==", compares<Operator::Equal>},
    {"ne", compares<Operator::NotEqual>},
    {"!=", compares<Operator::NotEqual>},
    {"lessthan", compares<Operator::Less>},
    {"lt", compares<Operator::Less>},
    {"<", compares<Operator::Less>},
    {"le", compares<Operator::LessEqual>},
    {"<=", compares<Operator::LessEqual>},
    {"greaterthan", compares<Operator::Greater>},
    {"gt", compares<Operator::Greater>},
    {">", compares<Operator::Greater>},
    {"ge", compares<Operator::GreaterEqual>},
    {">=", compares<Operator::GreaterEqual>},
});

}  // namespace

const Builtin* find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace quern::jinja
