#pragma once

#include <span>

#include "plan/sampling.h"

namespace quern::reference {

/// The token that `sampling` chooses. `sampled` holds the tokens of the step before.
Token sample(std::span<const float> logits, const Sampling& sampling,
             std::span<const Token> sampled);

}  // namespace quern::reference
