#pragma once

#include <memory>

#include "plan/backend.h"

namespace quern::reference {

/// The back end that defines what a plan means: plain scalar code that sums in double precision
/// and quantizes neither activations nor state. With 0 threads, it uses one for each core.
std::unique_ptr<Backend> make_backend(int threads = 0);

}  // namespace quern::reference
