#include "engine/scoring.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace quern {
namespace {

/// The shortest window that has a token to score.
constexpr int kSmallestWindow = 3;

class Mean {
 public:
  void add(double value) {
    ++count_;
    sum_ += value;
    squares_ += value * value;
  }
  int64_t count() const { return count_; }
  Estimate estimate() const {
    const double mean = sum_ / count_;
    const double variance = std::max(squares_ / count_ - mean * mean, 0.0);
    return {mean, count_ > 1 ? std::sqrt(variance / (count_ - 1)) : 0};
  }
  /// Of the exponential of the mean.
  Estimate exponential() const {
    const auto [mean, error] = estimate();
    return {std::exp(mean), std::exp(mean) * error};
  }

 private:
  int64_t count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

/// The softmax of a row of logits.
class Distribution {
 public:
  explicit Distribution(std::span<const float> logits)
      : logits_(logits), best_(std::ranges::max_element(logits) - logits.begin()) {
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - logits[best_]);
    log_sum_ = logits[best_] + std::log(sum);
    require(std::isfinite(log_sum_),
            "the model's logits are not finite, so its weights may be damaged");
  }

  Token best() const { return best_; }
  double log_probability(Token token) const { return logits_[token] - log_sum_; }

  /// KL(this ‖ other)
  double divergence(const Distribution& other) const {
    double sum = 0;
    for (Token token = 0; token < logits_.size(); ++token) {
      const double own = log_probability(token);
      sum += std::exp(own) * (own - other.log_probability(token));
    }
    return sum;
  }

 private:
  std::span<const float> logits_;
  Token best_;
  double log_sum_;
};

struct Scores {
  Mean loss;
  Mean baseline_loss;
  Mean divergence;
  Mean agreement;
};

void score_window(Engine& engine, Engine* baseline, std::span<const Token> window, Scores& scores) {
  const int first = static_cast<int>(window.size()) / 2;
  LogitReader rows(engine, window, first);
  std::optional<LogitReader> baseline_rows;
  if (baseline != nullptr) baseline_rows.emplace(*baseline, window, first);
  for (const Token next : window.subspan(first + 1)) {
    const Distribution ours(rows.next());
    scores.loss.add(-ours.log_probability(next));
    if (!baseline_rows) continue;
    const Distribution theirs(baseline_rows->next());
    scores.baseline_loss.add(-theirs.log_probability(next));
    scores.divergence.add(theirs.divergence(ours));
    scores.agreement.add(ours.best() == theirs.best());
  }
}

}  // namespace

LoadOptions logits_options(LoadOptions options, size_t tokens, int chunk) {
  require(tokens > 0, "there are no tokens to compute logits for");
  options.longest = static_cast<int>(std::min<size_t>(tokens, kNoLimit));
  options.step_tokens = chunk;
  options.all_logits = true;
  options.snapshots = 0;
  return options;
}

LogitReader::LogitReader(Engine& engine, std::span<const Token> tokens, int first)
    : engine_(engine), sequence_(engine), rows_left_(static_cast<int>(tokens.size()) - first) {
  sequence_.start(
      {.prompt = {tokens.begin(), tokens.end()}, .max_tokens = 0, .logits_from = first});
}

std::span<const float> LogitReader::next() {
  if (rows_left_ <= 0) return {};
  --rows_left_;
  while (events_.empty()) events_ = engine_.advance();
  const Event& event = events_.front();
  require(event.finish != Finish::Failed, "{}", event.error);
  events_ = events_.subspan(1);
  return event.logits;
}

LoadOptions perplexity_options(LoadOptions options) {
  if (options.context == 0) options.context = kDefaultPerplexityWindow;
  options.all_logits = true;
  options.snapshots = 0;
  return options;
}

void check_perplexity_text(size_t tokens, int window) {
  require(window >= kSmallestWindow,
          "a window of {} tokens has none to score; -c must be {} or more", window,
          kSmallestWindow);
  require(tokens >= window,
          "the text has {} tokens, fewer than one window of {}; give more text, or lower -c",
          tokens, window);
}

Perplexity measure_perplexity(Engine& engine, Engine* baseline, std::span<const Token> tokens,
                              std::optional<Token> bos, const Reporter& reporter) {
  const size_t length = engine.context();
  check_perplexity_text(tokens.size(), engine.context());
  if (baseline != nullptr) {
    require(baseline->model().vocabulary() == engine.model().vocabulary(),
            "the models cannot be compared: their vocabularies have {} and {} tokens",
            engine.model().vocabulary(), baseline->model().vocabulary());
  }
  if (const size_t rest = tokens.size() % length) {
    reporter.note(fmt::format("the last {} tokens do not fill a window and are not scored", rest));
  }

  const size_t windows = tokens.size() / length;
  Scores scores;
  for (size_t i = 0; i < windows; ++i) {
    reporter.progress("scoring", i, windows);
    std::vector<Token> window(&tokens[i * length], &tokens[i * length] + length);
    if (bos) window.front() = *bos;
    score_window(engine, baseline, window, scores);
  }
  reporter.progress("scoring", windows, windows);

  Perplexity result = {.windows = static_cast<int>(windows),
                       .scored_tokens = scores.loss.count(),
                       .perplexity = scores.loss.exponential()};
  if (baseline != nullptr) {
    result.baseline = {.perplexity = scores.baseline_loss.exponential(),
                       .kl_divergence = scores.divergence.estimate(),
                       .top1_agreement = scores.agreement.estimate().mean};
  }
  return result;
}

}  // namespace quern
