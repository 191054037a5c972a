#pragma once

#include <string>
#include <vector>

#include "engine/work.h"

namespace quern {

/// A step's operations of one kind and size, such as the attention of all layers.
struct ProfileEntry {
  struct Kernel {
    std::string name;
    double seconds = 0;
  };

  std::string name;
  int count = 0;
  double seconds = 0;
  Work work;
  std::vector<Kernel> kernels;  ///< in the order of their launches, where the device tells
};

/// Sums up the timings of a step, in the order of the plan.
std::vector<ProfileEntry> profile_of(const Plan& plan, const Capacity& capacity,
                                     const StepShape& step, std::span<const Timing> timings);

}  // namespace quern
