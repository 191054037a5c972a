// Cuts a plan into stages, which may run on different devices or machines.
#pragma once

#include <span>
#include <vector>

#include "plan/plan.h"
#include "plan/step.h"

namespace quern {

std::vector<WeightId> weights_read(Operation operation);

/// Whether a stage may start at this operation: no cache is used on both sides of it, and no rows
/// have been dropped yet.
bool can_cut(const Plan& plan, size_t operation);

/// The values that are written before an operation and read from it on.
std::vector<ValueId> crossing(const Plan& plan, size_t operation);

/// The operations from `first` to `end`, with only their own weights and state. Values keep their
/// ids, and those that cross its two ends are its inputs and outputs.
Plan stage_of(const Plan& plan, size_t first, size_t end);

/// The values that one stage hands to the next, side by side in the host's memory.
class Handover {
 public:
  Handover(const Plan& plan, size_t operation, int most_tokens);

  /// Lays the values out for a step of so many tokens.
  std::span<std::byte> arrange(size_t tokens);
  std::span<const Step::Output> outputs() const { return outputs_; }
  std::span<const Step::Input> inputs() const { return inputs_; }

 private:
  std::vector<size_t> row_bytes_;
  std::vector<std::byte> memory_;
  std::vector<Step::Output> outputs_;
  std::vector<Step::Input> inputs_;
};

}  // namespace quern
