// The methods of lists, mappings and loops.
#include <algorithm>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace quern::jinja {
namespace {

Value none() { return Value(Kind::None); }

Value append(const Value& self, const Arguments& arguments) {
  const Value added = arguments.single("object");
  self.edit(added).items.push_back(added);
  return none();
}

Value extend(const Value& self, const Arguments& arguments) {
  // A copy, because a list may be extended by itself.
  const Value more(Kind::List, to_list(arguments.single("iterable")).items());
  Values& items = self.edit(more).items;
  items.insert(items.end(), more.items().begin(), more.items().end());
  return none();
}

Value insert(const Value& self, const Arguments& arguments) {
  const auto [index, added] = arguments.bind("index", "object");
  Values& items = self.edit(added).items;
  const int64_t size = std::ssize(items);
  const int64_t at =
      std::clamp<int64_t>(index.integer() + (index.integer() < 0 ? size : 0), 0, size);
  Sandbox::spend(size - at);
  items.insert(items.begin() + at, added);
  return none();
}

Value pop_element(const Value& self, const Arguments& arguments) {
  Values& items = self.collection().items;
  int64_t at = arguments.single("index").integer_or(-1);
  if (at < 0) at += std::ssize(items);
  require(at >= 0 && at < std::ssize(items), "pop is out of the list's range");
  Sandbox::spend(std::ssize(items) - at);
  Value popped = items[at];
  items.erase(items.begin() + at);
  return popped;
}

auto equal_to(const Value& wanted) {
  return [wanted](const Value& each) { return equal(each, wanted); };
}

Value index_of(const Value& self, const Arguments& arguments) {
  const auto found = std::ranges::find_if(self.items(), equal_to(arguments.single("value")));
  require(found != self.items().end(), "the value is not in the list");
  return found - self.items().begin();
}

Value count(const Value& self, const Arguments& arguments) {
  return std::ranges::count_if(self.items(), equal_to(arguments.single("value")));
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind("key", "default");
  if (const Value* found = self.collection().find(key)) return *found;
  return arguments.positional.size() > 1 || fallback.defined() ? fallback : none();
}

Value pop_entry(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind("key", "default");
  require(fallback.defined() || self.collection().find(key) != nullptr,
          "the key is not in the mapping");
  Value popped = get(self, arguments);
  self.collection().erase(key);
  return popped;
}

Value update_entries(const Value& self, const Arguments& arguments) {
  for (const Value& entries : arguments.positional) update(self, entries);
  update(self, arguments.named);
  return none();
}

Value copy_entries(const Value& self) {
  Value copy(Kind::Dict);
  update(copy, self);
  return copy;
}

Value cycle(const Value& self, const Arguments& arguments) {
  require(!arguments.positional.empty(), "cycle needs values");
  return arguments.positional[self.collection().position % arguments.positional.size()];
}

Value copy_items(const Value& self) { return Value(Kind::List, self.items()); }

constexpr auto kTupleMethods = std::to_array<Builtin>({{"index", index_of}, {"count", count}});

constexpr auto kListMethods = std::to_array<Builtin>({
    {"append", append},
    {"extend", extend},
    {"insert", insert},
    {"pop", pop_element},
    {"index", index_of},
    {"count", count},
    {"copy", copy_items},
});

constexpr auto kDictMethods = std::to_array<Builtin>({
    {"get", get},
    {"items", [](const Value& self) { return Value(Kind::List, pairs(self)); }},
    {"keys", to_list},
    {"values", copy_items},
    {"pop", pop_entry},
    {"update", update_entries},
    {"copy", copy_entries},
});

constexpr auto kLoopMethods = std::to_array<Builtin>({{"cycle", cycle}});

}  // namespace

const Builtin* find_method(Kind kind, std::string_view name) {
  switch (kind) {
    case Kind::String: return find_string_method(name);
    case Kind::List: return find_builtin(kListMethods, name);
    case Kind::Tuple: return find_builtin(kTupleMethods, name);
    case Kind::Dict: return find_builtin(kDictMethods, name);
    case Kind::Loop: return find_builtin(kLoopMethods, name);
    default: return nullptr;
  }
}

}  // namespace quern::jinja
