#include "backends/reference/routing.h"

#include <cmath>
#include <numeric>
#include <tuple>

#include "backends/reference/arithmetic.h"

namespace quern::reference {
namespace {

/// The indices of `scores`, best first. Ties go to the lowest, and a NaN ranks below every number.
std::vector<int> ranking(std::span<const double> scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int id) {
    const bool last = std::isnan(scores[id]);
    return std::tuple(last, last ? 0 : -scores[id], id);
  });
  return order;
}

/// The groups whose experts may be chosen.
std::vector<int> best_groups(const Route& op, std::span<const double> scores) {
  if (op.groups == 1) return {0};
  std::vector<double> sums;
  for (int group = 0; group < op.groups; ++group) {
    const std::span members = head_of(scores, group, scores.size() / op.groups);
    const std::vector<int> order = ranking(members);
    sums.push_back(members[order[0]] + members[order[1]]);
  }
  std::vector<int> groups = ranking(sums);
  groups.resize(op.groups_used);
  return groups;
}

}  // namespace

std::vector<Choice> choose_experts(const Route& op, int slots, std::span<const float> logits,
                                   std::span<const float> bias) {
  std::vector<double> scores(logits.begin(), logits.end());
  if (op.scoring == Route::Scoring::Softmax) {
    softmax(scores);
  } else {
    std::ranges::transform(scores, scores.begin(), sigmoid);
  }
  std::vector<double> biased = scores;
  for (size_t expert = 0; expert < bias.size(); ++expert) biased[expert] += bias[expert];

  const std::vector<int> groups = best_groups(op, biased);
  const int group_size = logits.size() / op.groups;
  std::vector<Choice> chosen;
  double total = 0;
  for (const int expert : ranking(biased)) {
    if (chosen.size() == slots) break;
    if (std::ranges::count(groups, expert / group_size) == 0) continue;
    chosen.push_back({expert, scores[expert]});
    total += scores[expert];
  }
  for (Choice& choice : chosen) choice.weight *= op.scale / (op.renormalize ? total : 1);
  return chosen;
}

Share share_of(int expert, const Matrix& ids) {
  Share share;
  for (int token = 0; token < ids.rows; ++token) {
    for (int slot = 0; slot < ids.width; ++slot) {
      if (ids.id(token, slot) != expert) continue;
      share.tokens.push_back(token);
      share.slots.push_back(slot);
    }
  }
  return share;
}

}  // namespace quern::reference
