#pragma once

#include <filesystem>

#include "base/report.h"
#include "gguf/file.h"

namespace quern::hub {

/// A checkpoint's folder, seen as the GGUF file that holds the same model. No weights are held:
/// the tensors read the checkpoint's files, in the order that GGUF wants.
gguf::File open_checkpoint(const std::filesystem::path& folder, const Reporter& reporter = {});

}  // namespace quern::hub
