#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace quern::text {

/// Cuts text into words by a pre-tokenizer's patterns.
class Splitter {
 public:
  using Visit = std::function<void(std::string_view word)>;

  explicit Splitter(std::span<const std::string_view> patterns);

  /// Visits the words in order. They cover `text`, which must be valid UTF-8.
  void split(std::string_view text, const Visit& visit) const;

 private:
  using Pattern = std::shared_ptr<pcre2_real_code_8>;
  class Run;
  std::vector<Pattern> patterns_;
};

}  // namespace quern::text
