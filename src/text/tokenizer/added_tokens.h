#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "text/tokenizer/token_table.h"

namespace quern::text {

/// The control and user-defined tokens, which are cut out of a text before the rest is merged.
class AddedTokens {
 public:
  struct Entry {
    std::string_view spelling;
    Token token;
    bool is_control;
    /// Whether the token takes in the white space on that side of it.
    bool strips_left = false;
    bool strips_right = false;
  };

  /// `tokens` must outlive this.
  AddedTokens(const gguf::Metadata& metadata, const TokenTable& tokens);

  /// The longest token that `text` starts with, or null. A control token must lie within the
  /// first `trusted` bytes.
  const Entry* match(std::string_view text, size_t trusted) const;

 private:
  std::vector<Entry> entries_;  // Sorted by spelling.
  std::array<bool, 256> first_bytes_{};
};

}  // namespace quern::text
