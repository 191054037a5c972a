#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/fitting.h"
#include "engine/request.h"
#include "gguf/file.h"

namespace quern {

/// What can be said of a file without reading its weights.
struct Facts {
  struct FormatUse {
    Format format;
    int tensors = 0;
    int64_t weights = 0;
    int64_t bytes = 0;
  };
  struct Runnable {
    int layers = 0;
    int vocabulary = 0;
    int trained_context = 0;
    int context = 0;    ///< that the options give
    int snapshots = 0;  ///< likewise
    Sampler sampler;
    MemoryNeed memory;
    Fit fit;
    int64_t cache_bytes_per_token = 0;
    int64_t bytes_read_per_token = 0;  ///< to generate one token from an empty cache
    std::vector<std::string> plan;     ///< a line for each operation
    /// Whose kernel multiplies each tensor, by its name. Vectors and tables have none.
    std::map<std::string, std::string> kernels;
  };

  std::string architecture;
  int64_t parameters = 0;
  int64_t bytes = 0;
  std::vector<FormatUse> formats;  ///< most bytes first
  /// None, with a note, for an unknown architecture or a file that holds only a vocabulary.
  std::optional<Runnable> model;
};

/// Throws if the file is inconsistent.
Facts inspect(const gguf::File& file, const LoadOptions& options, const Reporter& reporter = {});

}  // namespace quern
