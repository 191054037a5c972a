#pragma once

#include <map>
#include <set>
#include <vector>

#include "plan/plan.h"

namespace quern::cuda {

/// Which operations are done within others. It points into its plan.
struct Fusion {
  /// Cached experts take nothing over.
  explicit Fusion(const Plan& plan, bool cached_experts = false);

  /// Norms of whole rows that only products read, by their result. Each product does its own.
  std::map<ValueId, const Norm*> norms;
  /// By the index of the attention that follows at once, which may do it for generated tokens.
  std::map<size_t, const RopeStore*> rotations;
  /// By the index of the experts that follow at once, which make the choice.
  std::map<size_t, const Route*> routes;
  /// By the index of a shared expert just before. The scores come ahead of it, with its share, so
  /// that the chosen experts' weights can be fetched while it runs.
  std::map<size_t, const Route*> early_scores;
  /// By the index of the norm or the attention just before, which applies it.
  std::map<size_t, const Pointwise*> gates;
  /// The indices of convolutions that, for generated tokens, do the scan and the norm after them.
  std::set<size_t> nets;
  /// Inputs must outlast all operations that run as one with theirs.
  std::vector<LateRead> late_reads;
};

}  // namespace quern::cuda
