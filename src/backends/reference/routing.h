#pragma once

#include <span>
#include <vector>

#include "backends/reference/matrix.h"
#include "plan/operations.h"

namespace quern::reference {

struct Choice {
  int expert = 0;
  double weight = 0;
};

/// One token's experts, best first, from the router's products. `bias` may be empty.
std::vector<Choice> choose_experts(const Route& op, int slots, std::span<const float> logits,
                                   std::span<const float> bias);

/// The slots that name one expert, as two lists of the same length.
struct Share {
  std::vector<int> tokens;
  std::vector<int> slots;
};
Share share_of(int expert, const Matrix& ids);

}  // namespace quern::reference
