#pragma once

#include <vector>

#include "support/tiny_model.h"

namespace quern {

/// Seeded tokens of the tiny model, none of them a control token.
inline std::vector<Token> some_tokens(int count, uint64_t seed = 0) {
  std::vector<Token> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = 4 + mix(seed, i) % (TinyModel::kVocabulary - 4);
  return tokens;
}

inline std::vector<Token> operator+(std::vector<Token> left, const std::vector<Token>& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

}  // namespace quern
