#include "backends/reference/sample.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "plan/step.h"

namespace quern::reference {
namespace {

Token best(const std::vector<float>& logits, const SamplingSettings& settings = {},
           const std::vector<Token>& recent = {}, const std::vector<uint32_t>& mask = {}) {
  return sample(logits, {settings, 0, recent, mask}, std::array{1});
}

TEST(Sample, TakesTheFirstOfTheBestFiniteTokensThatTheMaskAllows) {
  EXPECT_EQ(best({1, 3, 3}), 1);
  EXPECT_EQ(best({NAN, INFINITY, -INFINITY, -5}), 3);
  EXPECT_EQ(best({1, 3, 2}, {}, {}, {0b101}), 2);
  EXPECT_EQ(best(std::vector<float>(40), {}, {}, {0, 0b100}), 34);
  EXPECT_EQ(best({NAN, 1}, {.temperature = 1}, {}, {0b101}), kNoToken);
}

TEST(Sample, PenalizesRecentTokens) {
  EXPECT_EQ(best({2.1, 4}, {.repeat_penalty = 2}, {1}), 0);
  EXPECT_EQ(best({1.9, 4}, {.repeat_penalty = 2}, {1, 1, 2, -1}), 1);
  EXPECT_EQ(best({-1.9, -1}, {.repeat_penalty = 2}, {sampled_token(0)}), 0);
  // 4 / 2 - (0.5 + 3 × 0.25) = 0.75
  const SamplingSettings all = {
      .repeat_penalty = 2, .presence_penalty = 0.5, .frequency_penalty = 0.25};
  EXPECT_EQ(best({0.76, 4}, all, {1, 1, 1}), 0);
  EXPECT_EQ(best({0.74, 4}, all, {1, 1, 1}), 1);
  EXPECT_EQ(best({0, 3e38}, {.repeat_penalty = 0.5}, {1}), 0);
}

TEST(Sample, DrawsFromTheSoftmaxOfTheTokensThatStay) {
  std::vector<float> logits = {2, 4, 1, 3};
  for (float& logit : logits) logit = std::log(logit);
  const std::vector<std::pair<SamplingSettings, std::array<double, 4>>> odds = {
      {{.temperature = 1}, {2, 4, 1, 3}},
      {{.temperature = 0.5}, {4, 16, 1, 9}},
      {{.temperature = 1, .top_k = 3}, {2, 4, 0, 3}},
      {{.temperature = 1, .top_p = 0.71}, {2, 4, 0, 3}},
      {{.temperature = 1, .top_p = 0}, {0, 1, 0, 0}},
      // Of the best three, the best two have 7/9.
      {{.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4, 0, 3}},
      // The cuts look at temperature 1.
      {{.temperature = 0.5, .top_p = 0.8}, {4, 16, 0, 9}},
      {{.temperature = 0.5, .min_p = 0.3}, {4, 16, 0, 9}},
  };
  constexpr int kDraws = 20000;
  for (size_t row = 0; row < odds.size(); ++row) {
    const auto& [settings, expected] = odds[row];
    std::array<int, 4> counts{};
    for (int position = 0; position < kDraws; ++position) {
      ++counts.at(sample(logits, {settings, sampling_key(row, 0, position)}, {}));
    }
    for (int token = 0; token < 4; ++token) {
      const double share = expected[token] / std::reduce(expected.begin(), expected.end());
      EXPECT_NEAR(counts[token], kDraws * share, 4 * std::sqrt(kDraws * share * (1 - share)))
          << "settings " << row << ", token " << token;
    }
  }
}

}  // namespace
}  // namespace quern::reference
