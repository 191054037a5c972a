#pragma once

#include <memory>

#include "backends/cuda/weights.h"
#include "plan/backend.h"

namespace quern::cuda {

std::unique_ptr<Program> compile_program(const Plan& plan, const Capacity& capacity, const Gpu& gpu,
                                         Loaders& loaders, const Reporter& reporter);

}  // namespace quern::cuda
