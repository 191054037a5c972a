#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace quern::jinja {

/// Errors start with "line N:".
Body parse(std::string_view source);

}  // namespace quern::jinja
