#pragma once

#include "models/reader.h"
#include "plan/operations.h"

namespace quern::models {

/// The rotation of heads `head_dim` wide, with the file's context scaling folded in.
Rope read_rope(Reader& file, Rope::Pairing pairing, int head_dim, int trained_context);

}  // namespace quern::models
