// The names of models and of their files.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace quern::hub {

struct ModelName {
  std::string repository;  ///< owner/repo
  std::string variant;     ///< the QUANT in lower case, or empty
};

/// Reads `owner/repo[:QUANT]`, which may start with hf.co/ or the hub's address.
std::optional<ModelName> parse_model_name(std::string_view text);

/// Whether a relative path stays below its folder, names nothing hidden, and is fit to print.
bool is_safe_path(std::string_view path);

/// Whether conversion reads the file at this path in a checkpoint.
bool is_checkpoint_file(std::string_view path);

}  // namespace quern::hub
