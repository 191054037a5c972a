// Values as text, byte for byte as Python writes them.
#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace quern::jinja {

/// Python's `str`.
void print(const Value& value, Text& out);
/// The same as a string value, which is `value` itself if it is one.
Value to_string(const Value& value);

Text repr(const Value& value);

struct JsonStyle {
  std::optional<Text> indent;
  Text item_separator{", ", kFromRequest};
  Text key_separator{": ", kFromRequest};
  bool ensure_ascii = false;
  bool sort_keys = false;
};

/// Python's `json.dumps`.
Text to_json(const Value& value, const JsonStyle& style = {});

}  // namespace quern::jinja
