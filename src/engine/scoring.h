// The logits of given tokens, and the measures of quality that are made from them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/engine.h"

namespace quern {

/// Options that suit a `LogitReader` of `tokens` tokens, fed `chunk` a step. With 0 they are fed
/// all at once, or as many as keep a step's logits within 128 MiB.
LoadOptions logits_options(LoadOptions options, size_t tokens, int chunk = 0);

/// Reads the logits of given tokens row by row, holding one step's worth at a time. No other
/// request may run on the engine meanwhile.
class LogitReader {
 public:
  /// The first row is that of position `first`.
  LogitReader(Engine& engine, std::span<const Token> tokens, int first = 0);

  /// The next row, valid until the next call. Empty after the last.
  std::span<const float> next();

 private:
  Engine& engine_;
  Sequence sequence_;
  std::span<const Event> events_;
  int rows_left_;
};

constexpr int kDefaultPerplexityWindow = 512;

/// Options that suit `measure_perplexity`, whose window is the context.
LoadOptions perplexity_options(LoadOptions options);

/// Throws if `tokens` tokens do not fill one window. Cheaper than loading a model to find out.
void check_perplexity_text(size_t tokens, int window);

/// A mean over the scored tokens, with its standard error.
struct Estimate {
  double mean = 0;
  double error = 0;
};

struct Perplexity {
  struct Comparison {
    Estimate perplexity;     ///< of the baseline
    Estimate kl_divergence;  ///< KL(baseline ‖ model), in nats
    double top1_agreement = 0;
  };
  int windows = 0;
  int64_t scored_tokens = 0;
  Estimate perplexity;
  std::optional<Comparison> baseline;
};

/// Cuts `tokens` into windows of the engine's context, starts each with `bos` if there is one, and
/// scores the second half of each, as llama-perplexity does. `baseline` may be null.
Perplexity measure_perplexity(Engine& engine, Engine* baseline, std::span<const Token> tokens,
                              std::optional<Token> bos, const Reporter& reporter = {});

}  // namespace quern
