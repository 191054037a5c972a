#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/source.h"
#include "quant/format.h"

namespace quern::hub::safetensors {

struct Array {
  std::string dtype;
  std::optional<Format> format;  ///< for the dtypes that we can read
  std::vector<int64_t> shape;    ///< the slowest dimension first
  std::shared_ptr<const Source> source;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

using Arrays = std::map<std::string, Array, std::less<>>;

/// Reads and checks one file's header.
Arrays read(const std::shared_ptr<const Source>& source);

struct Weights {
  Arrays arrays;
  std::vector<std::filesystem::path> paths;
};

/// Opens a folder's model.safetensors, or else the shards that its index names.
Weights open(const std::filesystem::path& folder);

}  // namespace quern::hub::safetensors
