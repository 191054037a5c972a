// Text that users hand over, in files, pipes or arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/options.h"

namespace quern::cli {

constexpr uint64_t kMaxTextBytes = 256 << 20;

enum class LineEnds : uint8_t {
  Unix,  ///< CRLF and CR become LF
  Keep,
};

/// A UTF-8 file without its byte-order mark; "-" is standard input. Other encodings are refused.
std::string read_text(const std::string& path, LineEnds line_ends = LineEnds::Unix,
                      uint64_t limit = kMaxTextBytes);

/// A text that one option gives and another reads from a file.
struct TextArgument {
  std::optional<std::string> text;
  std::optional<std::string> file;

  /// -p and -f.
  Options prompt_options(const std::string& what);
  bool given() const { return text || file; }
  /// Reads standard input if neither was given.
  std::string read(LineEnds line_ends = LineEnds::Unix) const;
};

}  // namespace quern::cli
