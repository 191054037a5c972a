#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/numbers.h"
#include "plan/operations.h"
#include "plan/pool.h"
#include "plan/sampling.h"

namespace quern {

/// Positions in one page of the cache.
constexpr int kPageTokens = 64;

/// Stands for the token that the step before sampled in its output row `row`, which the host may
/// not have seen yet.
constexpr Token sampled_token(int row) { return -2 - row; }

/// `token` itself, or the entry of `sampled` that it stands for.
constexpr Token resolve(Token token, std::span<const Token> sampled) {
  if (token > sampled_token(0)) return token;
  const auto row = static_cast<size_t>(sampled_token(0) - token);
  return row < sampled.size() ? sampled[row] : kNoToken;
}

/// Consecutive tokens of one sequence.
struct Span {
  int tokens = 0;
  int first_position = 0;
  /// Position p is kept in `pages[p / kPageTokens]`. Covers the span's last position.
  std::span<const int32_t> pages;
  /// The sequence's entry in `Pool::Slots`. A span at position 0 starts from zeros, whatever the
  /// slot holds.
  int slot = 0;
  /// Whether these are generated tokens instead of a prompt. A GPU may use other arithmetic for
  /// each kind, and this keeps that choice independent of the batch. The CPU has one arithmetic.
  bool generated = false;
  /// As `pages`, for the caches with a window. Entries before the widest window of the span's first
  /// token mean nothing, and their pages may not be read.
  std::span<const int32_t> window_pages;

  std::span<const int32_t> pages_in(Pool pool) const {
    return pool == Pool::Window ? window_pages : pages;
  }
};

/// One pass through a plan, for tokens of any number of sequences. Plain data, borrowed.
struct Step {
  struct Input {
    ValueId value;
    std::span<const std::byte> rows;
  };
  struct Output {
    ValueId value;
    std::span<std::byte> rows;
  };

  std::span<const Token> tokens;       ///< the spans' tokens, in the order of the spans
  std::span<const Span> spans;         ///< at most one for each sequence
  std::span<const int> output_rows;    ///< ascending indices into `tokens`
  std::span<const Sampling> sampling;  ///< one for each output row, or none to sample nothing
  std::span<const Input> inputs;       ///< one for each of the plan's inputs
  std::span<const Output> outputs;     ///< any of the plan's outputs, to be copied to the host
  /// One for each span, and lent as the outputs are. A span that needs weights which cannot be read
  /// gets the cause here, and its results and cache are wrong. With none, that error is thrown.
  std::span<std::string> failures;
};

}  // namespace quern
