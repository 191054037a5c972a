#pragma once

#include <span>

#include "quant/unpack.h"

namespace quern {

/// Finds scales, offsets and codes of an affine scheme that come close to `weights`, which must be
/// within f16's range.
Unpacked search(const Scheme& scheme, std::span<const float, kChunk> weights);

}  // namespace quern
