#pragma once

#include <memory>
#include <span>

#include "engine/fitting.h"

namespace quern {

/// Loads those of `parts` that are for `rank`, and runs them as one program. A part for the CPU
/// opens one with so many `threads` if `device` is a GPU. With several parts, a step may not name a
/// token that the step before it sampled.
std::unique_ptr<Program> compile_parts(const Plan& plan, std::span<const Part> parts, int rank,
                                       const Capacity& capacity, Backend& device, int threads,
                                       const Reporter& reporter);

}  // namespace quern
