#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/report.h"

namespace quern::jinja {

Value::Value(Text text)
    : kind_(Kind::String), object_(std::allocate_shared<Text>(Metered<Text>(), std::move(text))) {}

Value::Value(Kind kind, Values items) : kind_(kind) {
  if (!is_collection()) return;
  object_ = std::allocate_shared<Collection>(Metered<Collection>());
  collection().items = std::move(items);
}

Value Value::undefined(const Value& name) {
  Value value;
  if (name.is(Kind::String)) value.object_ = name.object_;
  return value;
}

Value Value::wide_integer(double nearest, std::string_view digits) {
  Value value = nearest;
  value.object_ = Value(Text(digits, kFromRequest)).object_;
  return value;
}

bool Value::truthy() const {
  if (is_number()) return real() != 0;
  if (is(Kind::String)) return !text().empty();
  if (is(Kind::List) || is(Kind::Tuple) || is(Kind::Dict)) return !items().empty();
  return given();
}

int64_t Value::integer() const {
  if (!is_whole()) fail_as("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) fail_as("a number");
  return is(Kind::Float) ? real_ : static_cast<double>(integer_);
}

const Text& Value::text() const {
  if (!is(Kind::String)) fail_as("a string");
  return *static_cast<const Text*>(object_.get());
}

Collection& Value::collection() const {
  if (!is_collection()) fail_as("a list or a mapping");
  return *static_cast<Collection*>(object_.get());
}

const Values& Value::items() const { return collection().items; }

std::string_view Value::digits() const {
  return is(Kind::Float) && object_ ? static_cast<const Text*>(object_.get())->view() : "";
}

Text Value::take_text() && {
  if (!is(Kind::String) || object_.use_count() > 1) return text();
  return std::move(*static_cast<Text*>(object_.get()));
}

Collection& Value::edit(const Value& incoming) const {
  Collection& edited = collection();
  if (incoming.is_collection()) Sandbox::watch(std::static_pointer_cast<Collection>(object_));
  return edited;
}

std::string Value::describe() const {
  constexpr std::array kNames = {
      "an undefined value", "none",   "a boolean", "an integer",  "a float",
      "a string",           "a list", "a tuple",   "a generator", "a mapping",
      "a namespace",        "a loop", "a function"};
  if (defined() || !object_) return kNames[static_cast<size_t>(kind_)];
  return "the undefined " + quote(static_cast<const Text*>(object_.get())->view());
}

void Value::fail_as(std::string_view expected) const {
  fail("expected {}, but got {}", expected, describe());
}

bool is_key(const Value& value) {
  if (value.is(Kind::Float)) return !std::isnan(value.real());
  if (!value.is(Kind::Tuple)) return !value.is_collection();
  const Nested nested;
  Sandbox::spend(std::ssize(value.items()));
  return std::ranges::all_of(value.items(), is_key);
}

bool KeyOrder::operator()(const Value& left, const Value& right) const {
  if (left.is(Kind::String) && right.is(Kind::String)) {
    const std::string_view a = left.view();
    const std::string_view b = right.view();
    if (a.size() != b.size()) return a.size() < b.size();
    if (a.size() >= 64) Sandbox::spend_bytes(a.size());
    return a < b;
  }
  if (left.is_whole() && right.is_whole()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.real() < right.real();
  if (!left.is(Kind::Tuple) || !right.is(Kind::Tuple)) return left.kind() < right.kind();
  Sandbox::spend(1 + std::ssize(left.items()));
  return std::ranges::lexicographical_compare(left.items(), right.items(), *this);
}

// A loop can nest lists deeper than the stack could unwind them, so this takes them apart in turn.
Collection::~Collection() {
  std::vector<Value> orphans;
  const auto adopt_from = [&](Collection& parent) {
    const auto adopt = [&](Value& child) {
      if (child.is_collection() && child.object_) orphans.push_back(std::move(child));
    };
    std::ranges::for_each(parent.items, adopt);
    adopt(parent.owner);
  };
  adopt_from(*this);
  while (!orphans.empty()) {
    const std::shared_ptr<void> orphan = std::move(orphans.back().object_);
    orphans.pop_back();
    if (orphan.use_count() == 1) adopt_from(*static_cast<Collection*>(orphan.get()));
  }
}

const Value* Collection::find(const Value& key) const {
  if (index_.empty() || !is_key(key)) return nullptr;
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : &items[found->second];
}

Value Collection::get(const Value& key) const {
  const Value* found = find(key);
  return found != nullptr ? *found : Value();
}

void Collection::set(const Value& key, Value item) {
  if (!is_key(key)) key.fail_as("a key");
  if (const Value* found = find(key)) {
    items[found - items.data()] = std::move(item);
    return;
  }
  items.push_back(std::move(item));
  keys.push_back(key);
  index_.emplace(key, items.size() - 1);
}

void Collection::erase(const Value& key) {
  const Value* found = find(key);
  if (found == nullptr) return;
  Sandbox::spend(std::ssize(items));
  const size_t at = found - items.data();
  index_.erase(key);
  for (auto& [_, position] : index_) position -= position > at ? 1 : 0;
  items.erase(items.begin() + at);
  keys.erase(keys.begin() + at);
}

void Collection::clear() noexcept {
  index_.clear();
  keys.clear();
  items.clear();
}

}  // namespace quern::jinja
