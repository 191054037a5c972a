#include "text/jinja/builtins.h"

#include <algorithm>

#include "base/error.h"
#include "base/report.h"

namespace quern::jinja {

void Arguments::bind_into(std::span<const std::string_view> names, std::span<Value> bound) const {
  require(positional.size() <= names.size(), "a call has {} arguments, but takes at most {}",
          positional.size(), names.size());
  std::ranges::copy(positional, bound.begin());
  if (!named.defined()) return;
  for (size_t i = 0; i < named.items().size(); ++i) {
    const std::string_view name = named.collection().keys[i].view();
    const auto found = std::find(names.begin() + std::ssize(positional), names.end(), name);
    if (found == names.end()) fail("a call has the unexpected argument {}", quote(name));
    bound[found - names.begin()] = named.items()[i];
  }
}

Value Builtin::operator()(const Value& self, const Arguments& arguments) const {
  const Nested nested;
  if (const auto* general = std::get_if<General>(&function)) return (*general)(self, arguments);
  arguments.bind();
  if (const auto* plain = std::get_if<Plain>(&function)) return (*plain)(self);
  return std::get<Predicate>(function)(self);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

Value bind_function(const Builtin& builtin, const Value& self) {
  const Value function(Kind::Function);
  function.collection().builtin = &builtin;
  function.collection().owner = self;
  return function;
}

const Builtin& filter_named(std::string_view name) {
  const Builtin* found = find_value_filter(name);
  if (found == nullptr) found = find_list_filter(name);
  if (found == nullptr) fail("the filter {} is unknown", quote(name));
  return *found;
}

const Builtin& test_named(std::string_view name) {
  const Builtin* found = find_test(name);
  if (found == nullptr) fail("the test {} is unknown", quote(name));
  return *found;
}

}  // namespace quern::jinja
