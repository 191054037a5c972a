#pragma once

#include "text/jinja/syntax.h"

namespace quern::jinja {

/// Runs a template with the dict `variables`, inside a `Sandbox`. Errors start with "line N:".
Text render(const Body& body, const Value& variables);

}  // namespace quern::jinja
