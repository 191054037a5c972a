#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plan/backend.h"

namespace quern {

/// The devices of this machine as `--device` spells them, best first.
std::vector<std::string> device_names();

/// Has the processes of a job on this machine take its NVIDIA GPUs in turn. It must come before any
/// device is named or opened.
void share_devices(int process, int processes);

/// Opens "auto", a kind such as "cpu", or one of `device_names`, in any letter case. A device that
/// is missing is an error. With 0 `threads`, the device chooses.
std::unique_ptr<Backend> open_device(std::string_view name, int threads = 0,
                                     const Reporter& reporter = {});

}  // namespace quern
