#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/report.h"

namespace quern::hub {

struct ConvertOptions {
  std::string type = "q8_0";  ///< one of `conversion_types()`, in any letter case
  int threads = 0;            ///< 0 for one on each core
};

/// f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m and q4_0.
std::vector<std::string> conversion_types();

/// Writes a checkpoint's folder, or a GGUF file, as one GGUF file, in little memory. `destination`
/// appears whole or not at all, and is never one of the source's files under any name.
void convert(const std::filesystem::path& source, const std::filesystem::path& destination,
             const ConvertOptions& options = {}, const Reporter& reporter = {});

}  // namespace quern::hub
