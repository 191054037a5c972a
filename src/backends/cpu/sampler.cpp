// The steps of plan/sampling.h, arranged so that the usual settings cost two quick passes.
#include "backends/cpu/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "plan/step.h"

namespace quern::cpu {
namespace {

/// The score of a token that has dropped out.
constexpr float kOut = -std::numeric_limits<float>::infinity();

struct Candidate {
  float score;
  Token token;
};

constexpr auto kBetter = [](Candidate a, Candidate b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
};
constexpr auto kWorse = [](Candidate a, Candidate b) { return kBetter(b, a); };

float finite_or_out(float score) { return std::abs(score) < -kOut ? score : kOut; }

void penalize(std::span<float> scores, const Sampling& sampling, std::span<const Token> sampled) {
  const SamplingSettings& settings = sampling.settings;
  std::array<Token, kMaxRecentTokens> recent;
  const auto end = std::ranges::transform(sampling.recent, recent.begin(), [&](Token token) {
                     return resolve(token, sampled);
                   }).out;
  std::sort(recent.begin(), end);
  for (auto first = recent.begin(), last = first; first != end; first = last) {
    last = std::upper_bound(first, end, *first);
    if (*first < 0 || *first >= scores.size() || scores[*first] == kOut) continue;
    float& score = scores[*first];
    score = score > 0 ? score / settings.repeat_penalty : score * settings.repeat_penalty;
    score -= settings.presence_penalty + settings.frequency_penalty * (last - first);
    score = finite_or_out(score);
  }
}

/// The first token from `token` on whose score is above `least`, or the end.
Token first_above(std::span<const float> scores, Token token, float least) {
  constexpr int kAtOnce = 32;  // a loop of a fixed length with no exit is vectorized
  for (; token + kAtOnce <= scores.size(); token += kAtOnce) {
    int above = 0;
    for (int i = 0; i < kAtOnce; ++i) above += scores[token + i] > least;
    if (above > 0) break;
  }
  while (token < scores.size() && scores[token] <= least) ++token;
  return token;
}

/// The `count` best that have not dropped out, in no order.
std::span<Candidate> best_of(std::span<const float> scores, size_t count, Candidate* heap) {
  size_t size = 0;
  Token token = 0;
  for (; token < scores.size() && size < count; ++token) {
    if (scores[token] > kOut) heap[size++] = {scores[token], token};
  }
  if (token == scores.size()) return {heap, size};
  std::make_heap(heap, heap + size, kBetter);
  while ((token = first_above(scores, token, heap[0].score)) < scores.size()) {
    std::pop_heap(heap, heap + size, kBetter);
    heap[size - 1] = {scores[token], token};
    std::push_heap(heap, heap + size, kBetter);
    ++token;
  }
  return {heap, size};
}

/// The fewest best whose probabilities reach `top_p`.
std::span<Candidate> nucleus_of(std::span<Candidate> candidates, double best, double top_p) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += std::exp(candidate.score - best);
  std::ranges::make_heap(candidates, kWorse);
  auto first = candidates.end();
  double sum = 0;
  do {
    std::pop_heap(candidates.begin(), first--, kWorse);
    sum += std::exp(first->score - best);
  } while (first != candidates.begin() && sum < top_p * total);
  return {first, candidates.end()};
}

Token draw(std::span<const Candidate> candidates, double best, const Sampling& sampling) {
  const double least = std::log(double{sampling.settings.min_p});
  Token winner = kNoToken;
  double lead = kOut;
  for (const auto [score, token] : candidates) {
    if (score - best < least) continue;
    const double scaled = (score - best) / sampling.settings.temperature;
    const double chance = uniform(sampling.key, token);
    // −log(−log(u)) is below −log(1 − u), which rules most tokens out without a logarithm.
    if (scaled - std::ilogb(1 - chance) * std::numbers::ln2 + 1 < lead) continue;
    const double perturbed = scaled - std::log(-std::log(chance));
    if (perturbed > lead || (perturbed == lead && token < winner)) {
      lead = perturbed;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

Sampler::Sampler(int vocabulary)
    : scores_(vocabulary * sizeof(float), Memory::Pages::Small),
      candidates_(vocabulary * sizeof(Candidate), Memory::Pages::Small) {}

Token Sampler::sample(std::span<const float> logits, const Sampling& sampling,
                      std::span<const Token> sampled) {
  const SamplingSettings& settings = sampling.settings;
  const std::span scores(scores_.data<float>(), logits.size());
  std::ranges::transform(logits, scores.begin(), finite_or_out);
  if (!sampling.mask.empty()) {
    for (size_t id = 0; id < scores.size(); ++id) {
      if ((sampling.mask[id / 32] >> id % 32 & 1) == 0) scores[id] = kOut;
    }
  }
  penalize(scores, sampling, sampled);
  for (const auto& [token, amount] : sampling.biases) {
    scores[token] = finite_or_out(scores[token] + amount);
  }

  const size_t count = settings.temperature <= 0 ? 1
                       : settings.top_k > 0      ? settings.top_k
                                                 : scores.size();
  std::span<Candidate> candidates = best_of(scores, count, candidates_.data<Candidate>());
  if (candidates.size() <= 1) return candidates.empty() ? kNoToken : candidates[0].token;
  const double best = std::ranges::min(candidates, kBetter).score;
  if (settings.top_p < 1) candidates = nucleus_of(candidates, best, settings.top_p);
  return draw(candidates, best, sampling);
}

}  // namespace quern::cpu
