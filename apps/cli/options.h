// How a command declares what it takes. Values are read strictly: decimal, whole and in range.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace quern::cli {

/// A command line that makes no sense. The exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <typename... Args>
void require_usage(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw UsageError(fmt::format(message, std::forward<Args>(args)...));
}

/// Takes an option's value, or throws `UsageError`.
using Reader = std::function<void(const std::string& value)>;

struct Option {
  /// `spelling` is as the help shows it: "-ctk, --cache-type-k TYPE", the flag "--raw", or the
  /// positional "MODEL". With no `help`, it is left out there.
  Option(std::string spelling, std::string help, Reader read);

  bool positional() const { return !spelling.starts_with('-'); }
  bool is_flag() const { return !positional() && spelling.ends_with(names.back()); }

  std::string spelling;
  std::string help;
  Reader read;
  std::vector<std::string> names;
  bool required = false;
  bool repeatable = false;
};

Option required(Option option);
Option repeatable(Option option);

using Options = std::vector<Option>;

Options operator+(Options first, const Options& second);

constexpr int kMaxInt = std::numeric_limits<int>::max();

int parse_integer(std::string_view text, int least, int most = kMaxInt);
float parse_number(const std::string& text);
/// Such as "8G" or "1.5GiB", which are powers of 1,024, or "8GB", a power of 1,000. At least 1.
uint64_t parse_size(const std::string& text);
/// The word among `choices`, which are in lower case, that `text` is in any case.
std::string parse_choice(std::string_view text, const std::vector<std::string>& choices);

Reader integer(int& target, int least, int most = kMaxInt);
/// Appends a list such as "128,512" or "[1, 2]".
Reader integers(std::vector<int>& target, int least, int most = kMaxInt);
Reader choice(std::string& target, std::vector<std::string> choices);
Reader assign(bool& target, bool value = true);

template <typename String>
Reader store(String& target) {
  return [&target](const std::string& value) { target = value; };
}

/// An option that habit brings along. It is accepted with a note of why it changes nothing.
Option without_effect(const std::string& spelling, const std::string& reason);

}  // namespace quern::cli
