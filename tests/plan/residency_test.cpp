#include "plan/residency.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "plan/sampling.h"
#include "support/errors.h"

namespace quern {
namespace {

constexpr int kExperts = 128;
constexpr int kUsed = 8;
constexpr int kSteps = 4000;

using Trace = std::vector<std::vector<int>>;

struct Traffic {
  const char* name;
  double skew;     ///< the expert of rank r is drawn with a weight of r^-skew
  int shift;       ///< steps after which the ranks are dealt anew
  double repeats;  ///< the chance that a slot keeps its expert
  double least;    ///< of the best policy's hits, with a third of the experts
};

Trace trace_of(const Traffic& traffic) {
  uint64_t draws = 0;
  const auto draw = [&] { return uniform(mix(7, draws++), 0); };
  std::vector<int> by_rank(kExperts);
  std::iota(by_rank.begin(), by_rank.end(), 0);
  std::vector<double> below = {0};
  for (int rank = 1; rank <= kExperts; ++rank)
    below.push_back(below.back() + std::pow(rank, -traffic.skew));
  Trace trace;
  std::set<int> used;
  for (int step = 0; step < kSteps; ++step) {
    for (int i = 1; i < kExperts && step % traffic.shift == 0; ++i) {
      std::swap(by_rank[i], by_rank[draw() * (i + 1)]);
    }
    std::erase_if(used, [&](int) { return draw() >= traffic.repeats; });
    while (used.size() < kUsed) {
      used.insert(
          by_rank[std::ranges::upper_bound(below, draw() * below.back()) - below.begin() - 1]);
    }
    trace.emplace_back(used.begin(), used.end());
  }
  return trace;
}

struct Score {
  double hits = 0;  ///< both as a share of all uses
  double stored = 0;
};

Score score_of_ours(const Trace& trace, int places) {
  Residency residency(kExperts, places);
  Score score;
  for (const std::vector<int>& used : trace) {
    residency.note(used);
    for (const int expert : used) {
      if (residency.place_of(expert)) {
        score.hits += 1.0 / (kSteps * kUsed);
      } else if (residency.admit(expert)) {
        score.stored += 1.0 / (kSteps * kUsed);
      }
    }
  }
  return score;
}

/// After each step, it keeps those with the lowest `rank(step, expert)`.
double hits_keeping(const Trace& trace, int places, const auto& rank) {
  std::vector<int> kept;
  int hits = 0;
  for (int step = 0; step < kSteps; ++step) {
    for (const int expert : trace[step]) {
      if (std::ranges::count(kept, expert) > 0) {
        ++hits;
      } else {
        kept.push_back(expert);
      }
    }
    std::ranges::sort(kept, {}, [&](int expert) { return rank(step, expert); });
    kept.resize(std::min<size_t>(kept.size(), places));
  }
  return 1.0 * hits / (kSteps * kUsed);
}

// Belady's rule, which no policy can beat, knows when each expert is needed next. On even
// traffic nothing else can do better than the cache's share of the experts.
TEST(Residency, ComesNearTheBestPolicyAndKeepsUpWithTheUsualOne) {
  for (const Traffic& traffic : {Traffic{"even", 0, kSteps, 0, 0.49},
                                 {"skewed", 1, kSteps, 0, 0.85},
                                 {"shifting", 1, 200, 0, 0.8},
                                 {"shifting fast", 1, 30, 0, 0.75},
                                 {"shifting and sticky", 0.7, 200, 0.4, 0.8}}) {
    const Trace trace = trace_of(traffic);
    std::vector<std::set<int>> uses(kExperts, {2 * kSteps});
    for (int step = 0; step < kSteps; ++step) {
      for (const int expert : trace[step]) uses[expert].insert(step);
    }
    const auto next_use = [&](int step, int expert) { return *uses[expert].upper_bound(step); };
    const auto age = [&](int step, int expert) {
      return step - *std::prev(uses[expert].upper_bound(step));
    };
    constexpr int kPlaces = kExperts / 3;
    const Score ours = score_of_ours(trace, kPlaces);
    const double best = hits_keeping(trace, kPlaces, next_use);
    const double recent = hits_keeping(trace, kPlaces, age);
    fmt::print("{}: {:.1f}% hits and {:.1f}% stored; the best {:.1f}%, the most recent {:.1f}%\n",
               traffic.name, 100 * ours.hits, 100 * ours.stored, 100 * best, 100 * recent);
    EXPECT_GE(ours.hits, traffic.least * best) << traffic.name;
    EXPECT_LE(ours.hits, best) << traffic.name;
    EXPECT_GE(ours.hits, recent - 0.01) << traffic.name;
  }
}

TEST(Residency, NeverEvictsWhatTheStepUses) {
  Residency residency(5, 2);
  for (const std::vector<int>& used : Trace{{2}, {2}, {2}, {0, 1}}) residency.note(used);
  EXPECT_EQ(residency.admit(0), 0);
  EXPECT_EQ(residency.admit(1), 1);
  residency.note({{0, 1, 2}});
  EXPECT_EQ(residency.gain(2), 0);
  EXPECT_EQ(residency.admit(2), std::nullopt);
  residency.note({{1, 2, 3}});
  EXPECT_EQ(residency.admit(3), std::nullopt);  // it is worth less than 0
  EXPECT_EQ(residency.admit(2), 0);
  EXPECT_EQ(residency.place_of(0), std::nullopt);
}

TEST(ExpertRoom, TakesNoMoreThanItIsGiven) {
  const std::vector<ExpertLayer> layers = {{100, 10}, {100, 30}, {4, 30}};
  const ExpertRoom room = divide_room(layers, 1000);
  EXPECT_EQ(room.transit_bytes, 240);
  EXPECT_THAT(room.places, testing::ElementsAre(16, 16, 4));
  EXPECT_THAT(divide_room(layers, 69).places, testing::Each(0));
  EXPECT_THAT([&] { divide_room(layers, 59); }, refuses("too small"));
}

}  // namespace
}  // namespace quern
