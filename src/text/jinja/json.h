#pragma once

#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace quern::jinja {

constexpr size_t kMaxJsonDepth = 128;

/// JSON as a value whose strings are from the request. Keys keep their order. Text that is not JSON
/// gives an undefined value, and the reason in `problem`.
Value parse_json(std::string_view json, std::string* problem = nullptr);

}  // namespace quern::jinja
