#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/source.h"
#include "gguf/metadata.h"
#include "quant/tensor.h"

namespace quern::gguf {

/// A model as GGUF describes it, with all shards joined. Tensor data is read on demand.
struct File {
  Metadata metadata;
  std::map<std::string, Tensor, std::less<>> tensors;
  std::vector<std::filesystem::path> paths;  ///< the file, or its shards; set by `open`
};

/// Opens and checks a file, or any shard of a split one.
File open(const std::filesystem::path& path);

/// Reads and checks a single file or shard.
File read(const std::shared_ptr<const Source>& source);

}  // namespace quern::gguf
