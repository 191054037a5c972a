#pragma once

#include <cstddef>

#include "quant/unpack.h"

namespace quern {

bool can_pack(Format format);

/// The inverse of `unpack`.
void pack(Format format, const Unpacked& chunk, int weights, std::byte* blocks);

}  // namespace quern
