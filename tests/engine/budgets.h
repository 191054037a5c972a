#pragma once

#include "engine/inspect.h"

namespace quern {

/// `options` with a budget for the device that is short of so much of the model's weights.
inline LoadOptions short_of(double share, const gguf::File& file, LoadOptions options) {
  constexpr uint64_t kPlenty = uint64_t{2} << 30;
  uint64_t& budget = options.device.starts_with("cpu") ? options.memory : options.gpu_memory;
  budget = kPlenty;
  const Part whole = inspect(file, options).model.value_or(Facts::Runnable()).fit.parts.at(0);
  budget -= whole.room.bytes - whole.memory.total() + share * whole.memory.weights;
  return options;
}

}  // namespace quern
