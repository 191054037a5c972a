#include "quant/format.h"

#include <algorithm>
#include <cctype>

namespace quern {

static_assert(std::ranges::all_of(kFormats, [](const auto& f) { return &info(f.format) == &f; }),
              "the table is in the order of the enumeration");

std::optional<Format> format_from_gguf(uint32_t id) {
  const auto* found = std::ranges::find(kFormats, id, &FormatInfo::gguf_id);
  return found == kFormats.end() ? std::nullopt : std::optional(found->format);
}

std::optional<Format> format_from_name(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const FormatInfo& candidate : kFormats) {
    if (std::ranges::equal(name, candidate.name, {}, lower)) return candidate.format;
  }
  return std::nullopt;
}

}  // namespace quern
