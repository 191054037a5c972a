// From a MODEL argument to a GGUF file, by way of the hub and the cache where needed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/report.h"

namespace quern::hub {

struct Options {
  /// What a checkpoint is converted to, such as "q4_k_m"; q8_0 if empty.
  std::string type;
  Reporter reporter;
};

/// The GGUF file for `model`: a GGUF file, a folder with a checkpoint, or `owner/repo[:QUANT]`.
/// Downloads and converts only what the cache lacks; for a cached model it makes no network call.
std::filesystem::path resolve(std::string_view model, const Options& options = {});

/// As `resolve` for `owner/repo[:QUANT]`, but always asks the hub for the newest revision.
std::filesystem::path pull(std::string_view name, const Options& options = {});

struct CachedModel {
  std::string name;  ///< as `resolve` and `remove` take it
  uint64_t bytes = 0;
  /// The GGUF file or the checkpoint's folder, unless the download or conversion was interrupted.
  std::optional<std::filesystem::path> path;
};

/// What the cache holds, sorted by name.
std::vector<CachedModel> list();

/// Deletes a model from the cache and returns the bytes freed. A name without `:QUANT` stands for
/// every variant; a checkpoint's folder stands for its conversions, and is itself left alone.
uint64_t remove(std::string_view model);

}  // namespace quern::hub
