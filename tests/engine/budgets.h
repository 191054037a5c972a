#pragma once

#include "engine/inspect.h"

namespace quern {

constexpr uint64_t kAmple = uint64_t{2} << 30;

/// A budget that is short of so much of the weights of a part, which was fitted in `kAmple`.
inline uint64_t short_of(double share, const Part& whole) {
  return kAmple - (whole.room.bytes - whole.memory.total() + share * whole.memory.weights);
}

/// `options` with such a budget for the device.
inline LoadOptions short_of(double share, const gguf::File& file, LoadOptions options) {
  uint64_t& budget = options.device.starts_with("cpu") ? options.memory : options.gpu_memory;
  budget = kAmple;
  budget =
      short_of(share, inspect(file, options).model.value_or(Facts::Runnable()).fit.parts.at(0));
  return options;
}

}  // namespace quern
