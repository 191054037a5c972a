// The functions that templates can call: filters, tests, methods and globals.
#pragma once

#include <array>
#include <span>
#include <string_view>
#include <variant>

#include "text/jinja/value.h"

namespace quern::jinja {

struct Arguments {
  Values positional;
  Value named;  ///< a dict, or undefined if there are none

  /// The arguments in the order of `names`; those left out are undefined. Any other is an error.
  template <typename... Names>
  std::array<Value, sizeof...(Names)> bind(Names... names) const {
    std::array<Value, sizeof...(Names)> bound;
    bind_into(std::array<std::string_view, sizeof...(Names)>{names...}, bound);
    return bound;
  }

  /// The only argument.
  Value single(const char* name) const { return bind(name)[0]; }

 private:
  void bind_into(std::span<const std::string_view> names, std::span<Value> bound) const;
};

/// `self` is what a filter or test is applied to, or a method's receiver.
struct Builtin {
  using Plain = Value (*)(const Value& self);
  using Predicate = bool (*)(const Value& self);
  using General = Value (*)(const Value& self, const Arguments& arguments);

  std::string_view name;
  std::variant<Plain, Predicate, General> function;

  Value operator()(const Value& self, const Arguments& arguments) const;
};

/// Null if the table has no such name.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);

/// A builtin as a value that can be called.
Value bind_function(const Builtin& builtin, const Value& self = {});

// Null for a name that is unknown.
const Builtin* find_value_filter(std::string_view name);
const Builtin* find_list_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_string_method(std::string_view name);
const Builtin* find_method(Kind kind, std::string_view name);
const Builtin* find_global(std::string_view name);

// These throw for a name that is unknown.
const Builtin& filter_named(std::string_view name);
const Builtin& test_named(std::string_view name);

}  // namespace quern::jinja
