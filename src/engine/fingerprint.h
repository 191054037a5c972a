#pragma once

#include <cstdint>

#include "gguf/file.h"

namespace quern {

/// A hash of the metadata, and of each tensor's name, shape, and bytes at its start, middle and
/// end. It tells models, quantizations and fine-tunes apart without reading them, but not a damaged
/// copy.
uint64_t fingerprint_of(const gguf::File& file);

}  // namespace quern
