#include "text/jinja/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace quern::jinja {
namespace {

// Builds values straight from the parser's events: `ordered_json` would take quadratic time over an
// object's keys, and its memory would not count against the sandbox.
struct Builder {
  Value root;
  Value pending_key;
  std::vector<Value> open;
  std::string problem;

  bool add(const Value& value) {
    Sandbox::spend();
    if (open.empty()) {
      root = value;
    } else if (open.back().is(Kind::Dict)) {
      open.back().collection().set(pending_key, value);
    } else {
      open.back().collection().items.push_back(value);
    }
    return true;
  }

  bool start(Kind kind) {
    require(open.size() < kMaxJsonDepth, "JSON nests deeper than the limit of {} levels",
            kMaxJsonDepth);
    const Value value(kind);
    add(value);
    open.push_back(value);
    return true;
  }

  bool end() {
    open.pop_back();
    return true;
  }

  bool null() { return add(Value(Kind::None)); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) {
    if (std::in_range<int64_t>(value)) return add(value);
    return number_float(static_cast<double>(value), std::to_string(value));
  }
  bool number_float(double value, const std::string& spelling) {
    const bool whole = spelling.find_first_not_of("-0123456789") == std::string::npos;
    return add(whole ? Value::wide_integer(value, spelling) : value);
  }
  bool string(const std::string& value) { return add(Text(value, kFromRequest)); }
  static bool binary(const nlohmann::json::binary_t&) { return false; }
  bool key(const std::string& value) {
    pending_key = Text(value, kFromRequest);
    return true;
  }
  bool start_object(size_t) { return start(Kind::Dict); }
  bool start_array(size_t) { return start(Kind::List); }
  bool end_object() { return end(); }
  bool end_array() { return end(); }

  bool parse_error(size_t, const std::string&, const std::exception& error) {
    const std::string_view message = error.what();
    problem = message.substr(message.find("] ") + 2);
    return false;
  }
};

}  // namespace

Value parse_json(std::string_view json, std::string* problem) {
  Builder builder;
  if (nlohmann::json::sax_parse(json, &builder)) return builder.root;
  if (problem != nullptr) *problem = builder.problem;
  return {};
}

}  // namespace quern::jinja
