#include "backends/cpu/routing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>

namespace quern::cpu {
namespace {

/// A number that orders by score and then by the lower id, with NaN last. Zero is below them all.
using Rank = uint64_t;

Rank rank_of(float score, int id) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);
  const uint32_t order = std::isnan(score) ? 1 : bits >> 31 ? ~bits : bits | 0x80000000U;
  return Rank{order} << 32 | static_cast<uint32_t>(~id);
}

int id_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

void keep_best(std::span<Rank> ranks, size_t count) {
  std::partial_sort(ranks.begin(), ranks.begin() + count, ranks.end(), std::greater());
}

void drop_worst_groups(const Route& op, std::span<Rank> ranks, const auto& biased) {
  const size_t size = ranks.size() / op.groups;
  std::array<Rank, kMaxExperts> groups;
  for (int group = 0; group < op.groups; ++group) {
    const auto members = ranks.subspan(group * size, size);
    keep_best(members, std::min<size_t>(2, size));
    const float second = size > 1 ? biased(id_of(members[1])) : 0;
    groups[group] = rank_of(biased(id_of(members[0])) + second, group);
  }
  keep_best(std::span(groups).first(op.groups), op.groups_used);
  for (int i = op.groups_used; i < op.groups; ++i) {
    std::ranges::fill(ranks.subspan(id_of(groups[i]) * size, size), 0);
  }
}

}  // namespace

void choose_experts(const RowKernels& kernels, const Route& op, std::span<const float> bias,
                    const RouterRow& row) {
  const std::span<float> scores = row.logits;
  if (op.scoring == Route::Scoring::Sigmoid) {
    kernels.pointwise({.function = Pointwise::Function::Sigmoid}, scores, {}, scores.data());
  } else {
    const float sum = kernels.exp(scores, std::ranges::max(scores), scores.data());
    for (float& score : scores) score /= sum;
  }

  const auto biased = [&](int id) { return bias.empty() ? scores[id] : scores[id] + bias[id]; };
  std::array<Rank, kMaxExperts> storage;
  const auto ranks = std::span(storage).first(scores.size());
  for (int id = 0; id < ranks.size(); ++id) ranks[id] = rank_of(biased(id), id);
  if (op.groups_used < op.groups) drop_worst_groups(op, ranks, biased);
  keep_best(ranks, row.ids.size());

  float sum = 0;
  for (size_t slot = 0; slot < row.ids.size(); ++slot) {
    row.ids[slot] = id_of(ranks[slot]);
    sum += scores[row.ids[slot]];
  }
  const float scale = op.renormalize && sum != 0 ? op.scale / sum : op.scale;
  for (size_t slot = 0; slot < row.ids.size(); ++slot) {
    row.weights[slot] = scores[row.ids[slot]] * scale;
  }
}

}  // namespace quern::cpu
