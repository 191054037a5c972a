#pragma once

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "plan/backend.h"

namespace quern::cpu {

/// The best rates that the pool's threads reach together, over a few tries.
Rates measure_rates(const ProbeKernels& probes, ThreadPool& pool);

}  // namespace quern::cpu
