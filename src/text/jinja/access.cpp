#include "text/jinja/access.h"

#include <algorithm>

#include "base/error.h"
#include "base/report.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace quern::jinja {
namespace {

Value element(const Values& items, int64_t index) {
  return index >= 0 && index < std::ssize(items) ? items[index] : Value();
}

Value loop_field(const Collection& loop, std::string_view name) {
  const Values& items = loop.items[0].items();
  const int64_t at = loop.position;
  if (name == "index0") return at;
  if (name == "index") return at + 1;
  if (name == "first") return at == 0;
  if (name == "last") return at + 1 == std::ssize(items);
  if (name == "length") return items.size();
  if (name == "revindex") return std::ssize(items) - at;
  if (name == "revindex0") return std::ssize(items) - at - 1;
  if (name == "previtem") return element(items, at - 1);
  if (name == "nextitem") return element(items, at + 1);
  if (name == "depth0") return loop.items[1];
  if (name == "depth") return loop.items[1].integer() + 1;
  return {};
}

Value character(const Text& text, int64_t index) {
  const size_t begin = offset_of(text.view(), index);
  if (begin == text.size()) return {};
  if (begin == 0 && index < 0 && index < -count_characters(text.view())) return {};
  return text.slice(begin, begin + character_at(text.view(), begin).size);
}

Value member(const Value& value, const Value& key) {
  if (!value.defined())
    fail("cannot take {} of {}", quote(to_string(key).view()), value.describe());
  if (value.is(Kind::Dict) || value.is(Kind::Namespace)) return value.collection().get(key);
  if (value.is(Kind::Loop) && key.is(Kind::String))
    return loop_field(value.collection(), key.view());
  if (!key.is_whole()) return {};
  const int64_t index = key.integer();
  if (value.is(Kind::String)) return character(value.text(), index);
  if (!value.is_list()) return {};
  return element(value.items(), index < 0 ? index + std::ssize(value.items()) : index);
}

Value method(const Value& value, const Value& name) {
  const Builtin* found = name.is(Kind::String) ? find_method(value.kind(), name.view()) : nullptr;
  return found != nullptr ? bind_function(*found, value) : Value();
}

Values slice_items(const Values& items, const Value& start, const Value& stop, int64_t step) {
  const int64_t size = std::ssize(items);
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto place = [&](int64_t index) {
    return std::clamp(index < 0 ? index + size : index, lowest, lowest + size);
  };
  const int64_t end = place(stop.integer_or(step > 0 ? size : -size - 1));
  step = std::clamp(step, -size - 1, size + 1);
  Values out;
  for (int64_t at = place(start.integer_or(lowest)); step > 0 ? at < end : at > end; at += step) {
    out.push_back(items[at]);
  }
  return out;
}

}  // namespace

Value attribute(const Value& value, const Value& name) {
  Value found = method(value, name);
  if (!found.defined()) found = member(value, name);
  return found.defined() ? found : Value::undefined(name);
}

Value item(const Value& value, const Value& key) {
  Value found = member(value, key);
  if (!found.defined()) found = method(value, key);
  return found.defined() ? found : Value::undefined(key);
}

Value slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.integer_or(1);
  require(stride != 0, "a slice's step cannot be zero");
  if (value.is_list()) return Value(value.kind(), slice_items(value.items(), start, stop, stride));
  if (!value.is(Kind::String)) value.fail_as("a list or a string");
  const Text& text = value.text();
  if (stride == 1) {
    const size_t begin = offset_of(text.view(), start.integer_or(0));
    const size_t end = stop.given() ? offset_of(text.view(), stop.integer()) : text.size();
    return text.slice(begin, std::max(begin, end));
  }
  Text out;
  for (const Value& each : slice_items(split_characters(text), start, stop, stride))
    print(each, out);
  return out;
}

Value to_list(const Value& value) {
  if (value.is_list()) return value;
  if (value.is(Kind::Dict)) return Value(Kind::List, value.collection().keys);
  if (value.is(Kind::String)) return Value(Kind::List, split_characters(value.text()));
  if (value.defined()) value.fail_as("a list, a mapping or a string");
  return Value(Kind::List);
}

Values pairs(const Value& mapping) {
  if (!mapping.is(Kind::Dict)) mapping.fail_as("a mapping");
  Values out;
  for (size_t i = 0; i < mapping.items().size(); ++i) {
    out.emplace_back(Kind::Tuple, Values{mapping.collection().keys[i], mapping.items()[i]});
  }
  return out;
}

void update(const Value& mapping, const Value& entries) {
  const Value list = entries.is(Kind::Dict) ? Value(Kind::List, pairs(entries)) : to_list(entries);
  for (const Value& pair : list.items()) {
    Sandbox::spend();
    if (!pair.is_list() || pair.items().size() != 2) pair.fail_as("a key and a value");
    mapping.edit(pair.items()[1]).set(pair.items()[0], pair.items()[1]);
  }
}

int64_t length(const Value& value) {
  if (value.is(Kind::String)) return count_characters(value.view());
  return std::ssize((value.is(Kind::Dict) ? value : to_list(value)).items());
}

}  // namespace quern::jinja
