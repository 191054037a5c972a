// A scheduler with a make-believe model in place of a device.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>

#include "base/error.h"
#include "engine/scheduler.h"
#include "engine/tokens.h"
#include "models/model.h"

namespace quern {

using Tokens = std::vector<Token>;

constexpr int kContext = 200;

/// A "model" whose next token depends on every token before it, and on all it is sampled with.
inline Token next_token(const Tokens& history, uint64_t key, const Tokens& recent,
                        std::span<const uint32_t> mask) {
  for (const Token token : history + recent) key = mix(key, token);
  for (int tried = 0; tried < TinyModel::kVocabulary; ++tried) {
    const Token token = (key % TinyModel::kVocabulary + tried) % TinyModel::kVocabulary;
    if (mask.empty() || (token / 32 < mask.size() && (mask[token / 32] >> token % 32 & 1) != 0))
      return token;
  }
  return kNoToken;
}

/// What a token leaves in the cache. With two arithmetics, as on a GPU, that depends on its phase.
inline Token trace(Token token, bool generated, bool one_arithmetic) {
  return generated && !one_arithmetic ? token + 1000 : token;
}

/// What a request should answer, worked out with no steps and no pages.
inline Tokens answer_to(const Request& request, bool one_arithmetic = true) {
  Tokens tokens = request.prompt;
  Tokens history = tokens;
  Tokens answer;
  while (answer.size() < request.max_tokens && tokens.size() < kContext) {
    const size_t window = request.sampler.repeat_penalty == 1 ? 0 : request.sampler.penalty_window;
    const Tokens recent(tokens.end() - std::min(window, tokens.size()), tokens.end());
    answer.push_back(
        next_token(history, sampling_key(request.seed, request.choice, tokens.size()), recent,
                   request.constraint ? request.constraint->mask() : std::span<const uint32_t>()));
    if (request.constraint) request.constraint->accept(answer.back());
    history.push_back(trace(answer.back(), true, one_arithmetic));
    tokens.push_back(answer.back());
    if (std::ranges::count(request.end_tokens, answer.back()) > 0) break;
  }
  return answer;
}

struct RigOptions {
  bool reuses_answers = true;
  std::optional<int> pages;
  state::Retention retention;
  int snapshots = 0;
  std::optional<int> window_pages;
  int micro_batches = 0;
};

/// Without snapshots, and with each kind that needs them.
constexpr state::Retention kRetentions[] = {{}, {.window = 40}, {.recurrent = true}, {70, true}};

/// Runs that model in place of a device, with the tokens themselves as its full cache. Windows and
/// slots hold digests of the text so far, which must agree with it.
class Rig {
 public:
  explicit Rig(int step_tokens, int sequences = 1, const RigOptions& options = {})
      : retention_(options.retention),
        capacity_{.tokens = step_tokens,
                  .outputs = sequences,
                  .spans = sequences,
                  .pages = options.pages.value_or(sequences * ceil_div(kContext, kPageTokens)),
                  .window_pages = options.window_pages.value_or(40),
                  .slots = sequences + options.snapshots},
        one_arithmetic_(options.reuses_answers),
        scheduler({{capacity_, retention_, options.snapshots, one_arithmetic_},
                   kContext,
                   model_.vocabulary(),
                   model_.logits(),
                   {},
                   options.micro_batches}) {
    model_.plan.caches[0].window = retention_.window;
    if (retention_.recurrent) model_.plan.states.emplace_back();
    for (const Pool pool : state::kPools) memory_[pool].resize(capacity_.entries(pool));
  }

  std::span<const Event> advance() {
    while (const auto batch = scheduler.next()) submit(*batch);
    if (results_.empty()) return {};
    const Tokens sampled = results_.front();
    results_.pop_front();
    return scheduler.complete(sampled);
  }

  /// The answer of the only request that is running.
  std::pair<Tokens, Finish> finish() {
    Tokens answer;
    for (int step = 0; step < 2 * kContext; ++step) {
      for (const Event& event : advance()) {
        if (event.token != kNoToken) answer.push_back(event.token);
        if (event.finish) return {answer, *event.finish};
      }
    }
    fail("the request did not finish");
  }

  int tokens_read() const {
    int read = 0;
    for (const auto& step : steps) {
      for (const int tokens : step) read += tokens;
    }
    return read;
  }

 private:
  static constexpr Token kSpoiled = 5000;

  Token& cell(const Span& span, Pool pool, int position) {
    return memory_[pool][span.pages_in(pool)[position / kPageTokens]][position % kPageTokens];
  }

  /// Writes a span's tokens, and returns all of its sequence's.
  Tokens store(const Span& span, std::span<const Token> tokens) {
    Tokens history;
    Token& slot = memory_[Pool::Slots][span.slot][0];
    Token digest = 0;
    bool spoiled = false;
    for (int at = 0; at < span.first_position + span.tokens; ++at) {
      const bool writes = at >= span.first_position;
      if (writes) {
        const Token token = tokens[at - span.first_position];
        fed_unseen += token < kNoToken;
        cell(span, Pool::Full, at) = trace(resolve(token, last_), span.generated, one_arithmetic_);
      }
      history.push_back(cell(span, Pool::Full, at));
      digest = static_cast<Token>(mix(digest, history.back()));
      spoiled |= history.back() == kSpoiled;
      if (spoiled) continue;  // its answer will be wrong, which is for the tests to notice
      if (retention_.recurrent && at + 1 == span.first_position)
        require(slot == digest, "a wrong slot");
      if (retention_.window > 0 && at > span.first_position - retention_.window) {
        if (writes) cell(span, Pool::Window, at) = digest;
        in_windows_.emplace_back(&cell(span, Pool::Window, at), digest);
      }
    }
    slot = digest;
    return history;
  }

  void spoil(const Span& span, std::string& failure) {
    failure = "a bad sector";
    cell(span, Pool::Full, span.first_position) = kSpoiled;
  }

  void submit(const Scheduler::Batch& batch) {
    const Step& step = batch.step;
    check_step(model_.plan, capacity_, step);
    for (const auto [pool, from, to] : batch.copies) memory_[pool][to] = memory_[pool][from];
    steps.emplace_back();
    in_windows_.clear();
    Tokens sampled;
    int row = 0;
    for (const Span& span : step.spans) {
      steps.back().push_back(span.tokens);
      const Tokens history = store(span, step.tokens.subspan(row));
      if (fails && fails()) spoil(span, step.failures[&span - step.spans.data()]);
      row += span.tokens;
      if (sampled.size() == step.sampling.size() || step.output_rows[sampled.size()] >= row)
        continue;
      const Sampling& sampling = step.sampling[sampled.size()];
      Tokens recent;
      for (const Token token : sampling.recent) recent.push_back(resolve(token, last_));
      sampled.push_back(next_token(history, sampling.key, recent, sampling.mask));
    }
    // A device stores all spans before it attends for any.
    for (const auto& [found, expected] : in_windows_) require(*found == expected, "a wrong window");
    results_.push_back(last_ = sampled);
  }

  models::Model model_ = models::describe(TinyModel{}.file());
  state::Retention retention_;
  Capacity capacity_;
  bool one_arithmetic_;
  state::ByPool<std::vector<std::array<Token, kPageTokens>>> memory_;
  std::vector<std::pair<const Token*, Token>> in_windows_;
  Tokens last_;
  std::deque<Tokens> results_;

 public:
  Scheduler scheduler;
  std::function<bool()> fails;          ///< asked for each span, if set
  std::vector<std::vector<int>> steps;  ///< the tokens of each span of each step
  int fed_unseen = 0;                   ///< tokens that were fed before the host saw them
};

/// Runs a request in a sequence of its own, and returns how much of its prompt was cached.
inline int reused_by(Rig& rig, const Request& request, bool one_arithmetic = true) {
  const SequenceId id = rig.scheduler.open();
  rig.scheduler.start(id, request);
  EXPECT_EQ(rig.finish().first, answer_to(request, one_arithmetic));
  const int reused = rig.scheduler.transcript(id).reused.value_or(-1);
  rig.scheduler.close(id);
  return reused;
}

inline Request asking(Tokens prompt, std::optional<std::string> scope = "") {
  return {.prompt = std::move(prompt), .max_tokens = 5, .cache_scope = std::move(scope)};
}

using Steps = std::vector<std::vector<int>>;

}  // namespace quern
