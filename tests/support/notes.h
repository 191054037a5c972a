#pragma once

#include <string>
#include <vector>

#include "base/report.h"

namespace quern {

/// A reporter that keeps its notes.
struct Notes {
  Notes() = default;
  Notes(const Notes&) = delete;
  Notes& operator=(const Notes&) = delete;

  std::vector<std::string> lines;
  Reporter reporter = {.note = [this](std::string_view line) { lines.emplace_back(line); }};
};

}  // namespace quern
