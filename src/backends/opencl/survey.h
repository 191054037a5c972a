#pragma once

#include <string>
#include <vector>

#include "backends/opencl/api.h"
#include "backends/portable/device.h"

namespace quern::opencl {

/// A device that can run the kernels.
struct Hardware {
  cl_device_id id = nullptr;
  int place = 0;  ///< in the drivers' own order
  bool is_gpu = false;
  std::string description;
  std::string driver;   ///< all that names the device's compiler
  std::string options;  ///< for that compiler: the language, and what dialect.cl may use
  portable::Limits limits;
};

struct Survey {
  std::vector<Hardware> devices;  ///< best first, and so GPUs before all others
  std::string gpu_obstacle;       ///< why a GPU was left out
  std::string obstacle;           ///< why there is no device at all
};

/// Of all platforms, made once.
const Survey& survey();

}  // namespace quern::opencl
