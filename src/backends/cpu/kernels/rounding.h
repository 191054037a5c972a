#pragma once

#include "backends/cpu/kernels/lanes.h"

namespace quern::cpu::QUERN_TIER {

/// Sets each code to `value × (127 / largest magnitude)`, rounded to nearest even, and returns
/// `largest magnitude / 127`. A block that is all but zero, or not finite, gets codes of zero; the
/// scale then passes a NaN or infinity on.
template <int Count>
float round_to_bytes(const float* __restrict values, int8_t* __restrict codes) {
  Ints magnitudes{};
  for (int i = 0; i < Count; i += kLanes) {
    magnitudes = larger(magnitudes, load<Ints>(values + i) & INT32_MAX);
  }
  const auto largest = as<float>(largest_of(magnitudes));
  if (largest >= 0x1p-120F && largest < kInfinity) {
    const float inverse = 127 / largest;
    for (int i = 0; i < Count; ++i) {
      codes[i] = static_cast<int8_t>(as<int32_t>(values[i] * inverse + kRounder));
    }
  } else {
    std::memset(codes, 0, Count);
  }
  return largest / 127;
}

}  // namespace quern::cpu::QUERN_TIER
