#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quern::text {

/// Passes text on until one of some strings is complete in it, however the text is cut into parts.
class StopStrings {
 public:
  explicit StopStrings(std::span<const std::string> stops);

  /// The text that can no longer be part of a stop string.
  std::string push(std::string_view text);

  bool contains(std::string_view stop) const;

  /// The text that was held back.
  std::string finish();

  const std::optional<std::string>& met() const { return met_; }

 private:
  /// Knuth, Morris and Pratt's search.
  struct Search {
    std::string stop;
    std::vector<size_t> border;  // For each prefix, its longest proper prefix that ends it too.
    size_t matched = 0;

    size_t advance(size_t from, char byte) const;
  };

  std::vector<Search> searches_;  // The longest first.
  std::string held_;
  std::optional<std::string> met_;
};

}  // namespace quern::text
