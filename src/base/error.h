#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace quern {

/// Every refusal and failure. Its message is one line that names the cause and, if any, the cure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

/// Checks input. Use `assert` for what only a bug can cause.
template <typename... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) [[unlikely]] {
    fail(message, std::forward<Args>(args)...);
  }
}

}  // namespace quern
