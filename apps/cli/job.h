#pragma once

#include "cli/command.h"

namespace quern::cli {

/// Runs a command. Under mpirun, one that runs a model does so on rank 0, and the other ranks serve
/// it with their layers.
void run_as_rank(Command& command);

}  // namespace quern::cli
