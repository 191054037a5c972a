#pragma once

#include <set>
#include <string>
#include <string_view>

#include "text/jinja/syntax.h"

namespace quern::text {

/// What chat templates disagree on.
struct TemplateHabits {
  std::set<std::string, std::less<>> roles_with_parts;  ///< whose content may be a list
  bool parsed_arguments = true;
  bool developer_role = false;
};

/// Finds them out by rendering small conversations.
TemplateHabits find_habits(std::string_view source, const jinja::Body& body);

}  // namespace quern::text
