#pragma once

#include <span>

#include "backends/cpu/memory.h"
#include "plan/sampling.h"

namespace quern::cpu {

/// Turns rows of logits into tokens, for one thread.
class Sampler {
 public:
  explicit Sampler(int vocabulary);

  /// `sampled` is what the step before chose, which `sampling.recent` may refer to.
  Token sample(std::span<const float> logits, const Sampling& sampling,
               std::span<const Token> sampled);

 private:
  Memory scores_;
  Memory candidates_;
};

}  // namespace quern::cpu
