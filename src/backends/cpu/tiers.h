#pragma once

#include <span>
#include <string_view>

#include "backends/cpu/kernels.h"

namespace quern::cpu {

struct Tier {
  std::string_view name;
  bool available;  ///< on this processor
  const Kernels* kernels;
};

/// Every tier in this build, best first. The last runs anywhere.
std::span<const Tier> tiers();

}  // namespace quern::cpu
