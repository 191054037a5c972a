#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plan/backend.h"

namespace quern::cuda {

/// Has the processes of a job on this machine take its GPUs in turn. It must come before all else.
void take_turn(int process, int processes);

/// The kernels that the GPU can run, best first: "wgmma" and "mma". None without a GPU.
std::vector<std::string> available_paths();

/// Why a GPU that is there cannot be used. Empty if it can, or if there is none.
std::string obstacle();

/// An empty path is the best. The threads load weights; 0 chooses their number.
std::unique_ptr<Backend> make_backend(std::string_view path = "", int threads = 0);

}  // namespace quern::cuda
