#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/matrix.h"
#include "backends/cpu/memory.h"
#include "base/report.h"
#include "base/thread_pool.h"
#include "plan/plan.h"

namespace quern::cpu {

/// A plan's weights in memory, each in the form that its operations read.
class Weights {
 public:
  Weights(const Plan& plan, bool with_experts, ThreadPool& pool, const Reporter& reporter);

  const Matrix& matrix(WeightId id) const { return *entry(id).matrix; }
  /// Always of a float format, so that activations are not rounded before experts are chosen.
  const Matrix& router(WeightId id) const { return *entry(id).router; }
  /// Empty for none.
  std::span<const float> vector(std::optional<WeightId> id) const {
    return id ? entry(*id).vector : std::span<const float>();
  }

 private:
  struct Entry {
    std::optional<Matrix> matrix;
    std::optional<Matrix> router;
    std::vector<float> vector;
  };

  const Entry& entry(WeightId id) const { return entries_[static_cast<size_t>(id)]; }
  void declare(const Plan& plan, const Operation& operation);

  std::vector<Entry> entries_;
  Memory memory_;
};

}  // namespace quern::cpu
