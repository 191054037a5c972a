#pragma once

#include <optional>
#include <vector>

#include "base/report.h"
#include "text/tokenizer/token_table.h"

namespace quern::text {

/// The tokens that begin a text and end generation.
struct SpecialIds {
  std::optional<Token> bos;
  std::optional<Token> eos;
  std::vector<Token> ends;  // Ascending.
};

/// Also makes control tokens of them, where the file has typed them as text.
SpecialIds read_special_ids(const gguf::Metadata& metadata, TokenTable& tokens,
                            const Reporter& reporter);

}  // namespace quern::text
