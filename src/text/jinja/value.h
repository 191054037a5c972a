#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/text.h"

namespace quern::jinja {

class Value;
struct Builtin;
struct Statement;
using Values = std::vector<Value, Metered<Value>>;

enum class Kind : uint8_t {
  Undefined,
  None,
  Bool,
  Integer,
  Float,
  String,
  // The rest are collections.
  List,
  Tuple,
  Generator,  ///< what `map` and `select` give: a list that is true even if empty
  Dict,
  Namespace,
  Loop,
  Function,
};

/// A Python value. Copies share their string or collection.
class Value {
 public:
  Value() = default;
  template <std::integral T>
  Value(T number)
      : kind_(std::same_as<T, bool> ? Kind::Bool : Kind::Integer),
        integer_(static_cast<int64_t>(number)) {}
  Value(double number) : kind_(Kind::Float), real_(number) {}
  Value(Text text);
  /// A string of the template's own.
  Value(const char* text) : Value(Text(text, kFromTemplate)) {}
  /// A collection, or None.
  explicit Value(Kind kind, Values items = {});

  /// An undefined value that remembers the string `name`, for messages.
  static Value undefined(const Value& name);
  /// An integer beyond 64 bits: it computes as a float, but prints as its digits.
  static Value wide_integer(double nearest, std::string_view digits);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool defined() const { return kind_ != Kind::Undefined; }
  /// Neither undefined nor None.
  bool given() const { return kind_ > Kind::None; }
  bool is_whole() const { return kind_ == Kind::Bool || kind_ == Kind::Integer; }
  bool is_number() const { return is_whole() || kind_ == Kind::Float; }
  bool is_list() const { return kind_ >= Kind::List && kind_ <= Kind::Generator; }
  bool is_collection() const { return kind_ >= Kind::List; }
  bool truthy() const;
  bool same_object(const Value& other) const { return object_ && object_ == other.object_; }

  // Each of these throws if the value is of another kind.
  int64_t integer() const;
  double real() const;
  const Text& text() const;
  std::string_view view() const { return text().view(); }
  Collection& collection() const;
  const Values& items() const;

  int64_t integer_or(int64_t fallback) const { return given() ? integer() : fallback; }
  /// The digits of a wide integer, or nothing.
  std::string_view digits() const;
  /// The text, without a copy if nothing else refers to it.
  Text take_text() &&;
  /// The collection, for storing `incoming` in it after it may have been shared.
  Collection& edit(const Value& incoming) const;

  /// Such as "a string", for messages.
  std::string describe() const;
  [[noreturn]] void fail_as(std::string_view expected) const;

 private:
  friend struct Collection;

  Kind kind_ = Kind::Undefined;
  union {
    int64_t integer_ = 0;
    double real_;
  };
  std::shared_ptr<void> object_;
};

/// Whether Python could hash the value.
bool is_key(const Value& value);

struct KeyOrder {
  bool operator()(const Value& left, const Value& right) const;
};

/// The parts of every value that holds others. Scopes are dicts too.
struct Collection {
  Values items;
  Values keys;  ///< one for each item of a dict or namespace, in the order of insertion
  /// A method's receiver, a scope's parent, or the scope around a macro or a recursive loop.
  Value owner;
  const Builtin* builtin = nullptr;
  const Statement* statement = nullptr;  ///< of a macro or a loop
  int64_t position = 0;                  ///< of a loop, whose `items` are its list and its depth
  bool watched = false;

  Collection() = default;
  Collection(const Collection&) = delete;
  Collection& operator=(const Collection&) = delete;
  ~Collection();

  const Value* find(const Value& key) const;
  /// Undefined if the key is missing.
  Value get(const Value& key) const;
  void set(const Value& key, Value item);
  void erase(const Value& key);
  void clear() noexcept;

 private:
  std::map<Value, size_t, KeyOrder, Metered<std::pair<const Value, size_t>>> index_;
};

}  // namespace quern::jinja
