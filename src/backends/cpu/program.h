#pragma once

#include <memory>

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "plan/backend.h"

namespace quern::cpu {

/// A program that runs each step within `submit`, with the caller as one of the pool's threads.
std::unique_ptr<Program> compile_program(const Plan& plan, const Capacity& capacity,
                                         const Kernels& kernels, ThreadPool& pool,
                                         const Reporter& reporter);

}  // namespace quern::cpu
