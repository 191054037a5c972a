#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace quern {

/// How long jobs talk to whoever started them. The library itself never prints.
struct Reporter {
  /// A line that the user should read, such as a default that was assumed.
  std::function<void(std::string_view line)> note = [](std::string_view) {};
  /// Called on the job's own thread. It may throw `Error` to cancel the job.
  std::function<void(std::string_view what, uint64_t done, uint64_t total)> progress =
      [](std::string_view, uint64_t, uint64_t) {};
  /// A line that holds no surprise, but that a command would show.
  std::function<void(std::string_view line)> detail = [](std::string_view) {};
};

/// Text from a file or a user, made fit for a one-line message: quoted, escaped and cut short.
std::string quote(std::string_view text);

/// A size for people, such as "1.5 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace quern
