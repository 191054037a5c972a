// The memory that a plan takes, worked out without a device.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "plan/backend.h"

namespace quern {

/// In bytes.
struct MemoryNeed {
  uint64_t weights = 0;
  uint64_t cache = 0;    ///< of the layers that keep every position, when it is full
  uint64_t state = 0;    ///< the windows and slots of all sequences and snapshots
  uint64_t buffers = 0;  ///< the values of one step
  uint64_t expert_cache = 0;

  uint64_t total() const { return weights + cache + state + buffers + expert_cache; }
};

/// The sizes of one plan or stage, at any capacity.
class Needs {
 public:
  explicit Needs(Plan plan);

  /// What the weights, the state and the values themselves take.
  MemoryNeed bare(const Capacity& capacity) const;
  /// With the most that a back end adds as padding and scratch.
  MemoryNeed on_device(const Capacity& capacity, bool gpu) const;

  /// The experts' part of the weights in `on_device`.
  uint64_t experts(bool gpu) const { return experts_[gpu]; }
  uint64_t least_expert_cache() const { return least_expert_cache_; }

 private:
  uint64_t scratch(const Capacity& capacity, bool gpu) const;

  Plan plan_;
  Plan padded_;  ///< only its caches and states
  std::vector<Value> buffers_;
  uint64_t weights_ = 0;
  std::array<uint64_t, 2> held_{};  ///< on a CPU, and on a GPU
  std::array<uint64_t, 2> experts_{};
  uint64_t least_expert_cache_ = 0;
};

}  // namespace quern
