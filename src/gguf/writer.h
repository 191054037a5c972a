#pragma once

#include <filesystem>
#include <functional>

#include "base/report.h"
#include "gguf/file.h"

namespace quern::gguf {

struct WriteOptions {
  /// The format to store a tensor in: its own, or one that `quantize` makes.
  std::function<Format(const Tensor&)> format = [](const Tensor& tensor) { return tensor.format; };
  int threads = 1;  ///< that quantize; 0 for one on each core
  Reporter reporter;
};

/// Writes `file` as one GGUF file of version 3, a few megabytes at a time. Checks free space first,
/// and leaves nothing behind if it fails. Tensors are named by their keys in `file.tensors`.
void write(const std::filesystem::path& path, const File& file, const WriteOptions& options = {});

}  // namespace quern::gguf
