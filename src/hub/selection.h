// Which of a repository's files make up a model.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hub/repository.h"

namespace quern::hub {

struct GgufModel {
  std::string quant;              ///< from the file's name, in lower case
  std::vector<RemoteFile> files;  ///< one, or all shards in order
};

/// The model that `variant`, in lower case, names: by its quant, by the end of its name or by its
/// file's name. An empty one stands for the default. No files, if nothing matches.
GgufModel select_gguf(std::span<const RemoteFile> files, std::string_view variant);

/// The quants of all GGUF models, sorted.
std::vector<std::string> available_quants(std::span<const RemoteFile> files);

/// The files of a safetensors checkpoint, with config.json first, or none.
std::vector<RemoteFile> select_checkpoint(std::span<const RemoteFile> files);

/// The default is the quant with the lowest rank.
int quant_rank(std::string_view quant);

}  // namespace quern::hub
