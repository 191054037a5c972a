// How one warp chooses a token's experts: best first, with a round of two votes for each.
//
//   lane l:  | expert l | expert 32 + l | expert 64 + l | ...
#pragma once

#include "backends/cuda/kernels/device.cuh"

namespace quern::cuda {

/// Contenders, `kEach` in each lane. Those whose order is 0 are out of the running.
template <int kEach>
struct Contest {
  struct Winner {
    int id;
    float score;
  };

  uint32_t orders[kEach];

  QUERN_DEVICE static int id_of(int i) { return i * kWarp + lane_id(); }

  /// A NaN ranks below every number.
  QUERN_DEVICE static uint32_t order_of_score(float score) {
    return isnan(score) ? 1 : order_of(score);
  }

  /// The best leaves the contest. Ties go to the lowest id.
  QUERN_DEVICE Winner take() {
    uint32_t own = 0;
    int own_id = 0;
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) {
      if (orders[i] >= own) own_id = id_of(i);
      own = max(own, orders[i]);
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, own);
    const int id = __reduce_min_sync(kAllLanes, own == best ? own_id : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kEach; ++i) orders[i] = id_of(i) == id ? 0 : orders[i];
    return {id, number_of(best)};
  }
};

/// The smallest chooser is for so many.
constexpr int kFewExperts = 4 * kWarp;

/// A softmax keeps the order of numbers, so such a choice needs scores only for its weights.
constexpr bool goes_by_logits(const Choice& job) {
  return job.softmax && job.bias == nullptr && job.groups_used >= job.groups;
}

/// Where a lane will find its logits.
struct Logits {
  const float* own;
  int left;  ///< of the row, from there on

  QUERN_DEVICE Logits(const Choice& job, int token)
      : own(at_once(job.logits[token] + lane_id())), left(at_once(job.logits.width - lane_id())) {}

  QUERN_DEVICE bool has(int i) const { return i * kWarp < left; }
};

/// The results do not depend on `kExperts`, as long as it covers them all.
template <int kExperts, bool kByLogits = false>
class Chooser {
 public:
  /// Only one that `weighs` can `write`.
  QUERN_DEVICE Chooser(const Choice& job, Logits logits, bool weighs) : job_(job) {
    bool spoilt = false;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      scores_[i] = logits.has(i) ? __ldcg(logits.own + i * kWarp) : -INFINITY;
      spoilt |= !(scores_[i] < INFINITY);
      slots_[i] = -1;
    }
    // One such logit makes every score of a softmax a NaN, and those tie.
    spoilt = __any_sync(kAllLanes, spoilt);
#pragma unroll
    for (int i = 0; i < kEach; ++i) experts_.orders[i] = spoilt ? 1 : order_of(scores_[i]);
    const bool by_scores = !kByLogits && !goes_by_logits(job);
    if (weighs || by_scores) score();
    if (by_scores) order_by_scores(logits);
  }

  /// Fills the first `count` slots, once. Returns the expert of the last.
  QUERN_DEVICE int fill(int count) {
    int slot = 0;
    int expert;
#pragma unroll 1
    do {
      expert = experts_.take().id;
#pragma unroll
      for (int i = 0; i < kEach; ++i) slots_[i] = id_of(i) == expert ? slot : slots_[i];
    } while (++slot < count);
    return expert;
  }

  /// Once all slots are filled.
  QUERN_DEVICE void write(int* ids, float* weights) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) total += slots_[i] >= 0 ? scores_[i] : 0;
    total = job_.renormalize ? across_lanes(total, Sum()) : 1;
    const float factor = total != 0 ? job_.scale / total : job_.scale;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (slots_[i] < 0) continue;
      ids[slots_[i]] = id_of(i);
      weights[slots_[i]] = scores_[i] * factor;
    }
  }

 private:
  static constexpr int kEach = kExperts / kWarp;

  QUERN_DEVICE static int id_of(int i) { return Contest<kEach>::id_of(i); }

  /// Turns logits into scores.
  QUERN_DEVICE void score() {
    if (!kByLogits && !job_.softmax) {
#pragma unroll
      for (float& score : scores_) score = __fdividef(1, 1 + expf(-score));
      return;
    }
    float best = -INFINITY;
#pragma unroll
    for (const float logit : scores_) best = fmaxf(best, logit);
    best = number_of(__reduce_max_sync(kAllLanes, order_of(best)));
    float total = 0;
#pragma unroll
    for (float& score : scores_) total += score = expf(score - best);
    const float share = __fdividef(1, across_lanes(total, Sum()));
#pragma unroll
    for (float& score : scores_) score *= share;
  }

  QUERN_DEVICE void order_by_scores(Logits logits) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float bias = logits.has(i) && job_.bias != nullptr ? job_.bias[id_of(i)] : 0;
      experts_.orders[i] = logits.has(i) ? experts_.order_of_score(scores_[i] + bias) : 0;
    }
    if (job_.groups_used < job_.groups) keep_best_groups();
  }

  QUERN_DEVICE void keep_best_groups() {
    const int size = job_.logits.width / job_.groups;
    const auto members_of = [&](int group) {
      Contest<kEach> members;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        members.orders[i] = unsigned(id_of(i) - group * size) < size ? experts_.orders[i] : 0;
      }
      return members;
    };
    Contest<kEach> groups = {};
#pragma unroll 1
    for (int group = 0; group < job_.groups; ++group) {
      Contest<kEach> members = members_of(group);
      const float first = members.take().score;
      const uint32_t order = groups.order_of_score(first + members.take().score);
#pragma unroll
      for (int i = 0; i < kEach; ++i) groups.orders[i] |= id_of(i) == group ? order : 0;
    }
    Contest<kEach> kept = {};
#pragma unroll 1
    for (int used = 0; used < job_.groups_used; ++used) {
      const Contest<kEach> members = members_of(groups.take().id);
#pragma unroll
      for (int i = 0; i < kEach; ++i) kept.orders[i] |= members.orders[i];
    }
    experts_ = kept;
  }

  const Choice& job_;
  float scores_[kEach];
  int slots_[kEach];  ///< -1 for an expert that has none
  Contest<kEach> experts_;
};

}  // namespace quern::cuda
