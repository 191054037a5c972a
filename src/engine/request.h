// What the engine is asked to do with a sequence, and what it reports back.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/report.h"
#include "gguf/metadata.h"
#include "plan/sampling.h"
#include "state/manager.h"
#include "text/constraint.h"

namespace quern {

using state::SequenceId;

constexpr int kNoLimit = std::numeric_limits<int>::max();

/// How a request chooses its tokens. The defaults take the best one.
struct Sampler : SamplingSettings {
  int penalty_window = 64;  ///< the last tokens that penalties count, the prompt's included
};

/// Throws if a setting is out of range.
void validate(const Sampler& sampler);

/// A bias that no logit comes near.
constexpr float kBan = -1e30F;

/// What `general.sampling.*` recommends, and Quern's defaults for the rest.
Sampler default_sampler(const gguf::Metadata& metadata, const Reporter& reporter = {});

/// The tokens that the file says must never be sampled.
std::vector<Token> suppressed_tokens(const gguf::Metadata& metadata, int vocabulary);

struct Request {
  std::vector<Token> prompt;
  int max_tokens = kNoLimit;  ///< to generate; with 0, the prompt is only read
  Sampler sampler;
  uint64_t seed = 0;
  std::vector<Token> end_tokens;
  /// Fed one a step in place of the first tokens sampled, as a benchmark needs.
  std::vector<Token> forced;
  /// Logits are reported for this position and all later ones.
  int logits_from = kNoLimit;
  int choice = 0;            ///< which of several answers with one seed this is
  std::vector<Bias> biases;  ///< as `Sampling` asks for them
  /// Limits what may be sampled. It serves this request alone.
  std::shared_ptr<text::Constraint> constraint;
  /// Requests with the same scope reuse each other's prefixes. With none, nothing is shared.
  std::optional<std::string> cache_scope;
  /// Lengths at which later prompts are likely to part from this one. A model with slots or windows
  /// can reuse a prefix only where it took a snapshot.
  std::vector<int> boundaries;
};

/// Bans `tokens`, but for those that the request has a bias for, or no room for among its biases.
void suppress(Request& request, std::span<const Token> tokens);

/// Throws if the request does not suit a model with this vocabulary and context.
void validate(const Request& request, int vocabulary, int context);

/// Throws, with both counts, if a prompt of `tokens` tokens is longer than the context.
void check_fits(int64_t tokens, int context);

enum class Finish : uint8_t {
  EndToken,
  StopString,
  TokenLimit,
  ContextFull,
  Cancelled,
  Failed,  ///< nothing could be sampled, or the constraint, the file or the device gave an error
};

/// What the model made of one position of one sequence.
struct Event {
  SequenceId sequence{};
  int position = 0;
  Token token = kNoToken;         ///< the next token of the answer, if there is one
  std::span<const float> logits;  ///< if they were asked for
  std::optional<Finish> finish;   ///< set on a request's last event
  std::string error;              ///< the cause, with `Finish::Failed`
};

}  // namespace quern
