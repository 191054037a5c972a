#pragma once

#include <span>

#include "backends/cpu/kernels.h"

namespace quern::cpu {

struct RouterRow {
  std::span<float> logits;  ///< become the scores
  std::span<int32_t> ids;
  std::span<float> weights;
};

/// Chooses one token's experts. `bias` may be empty.
void choose_experts(const RowKernels& kernels, const Route& op, std::span<const float> bias,
                    const RouterRow& row);

}  // namespace quern::cpu
