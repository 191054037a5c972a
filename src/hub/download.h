#pragma once

#include <cstdint>
#include <filesystem>

#include "base/report.h"
#include "hub/repository.h"

namespace quern::hub {

/// Where the bytes of `path` are while it downloads.
std::filesystem::path partial_path(const std::filesystem::path& path);

/// How much of `file` has yet to come.
uint64_t missing_bytes(const RemoteFile& file, const std::filesystem::path& path);

/// Downloads what is missing of `file`, then verifies, syncs and renames it to `path`. The caller
/// keeps other writers away.
void download(Repository& repository, const RemoteFile& file, const std::filesystem::path& path,
              const Reporter& reporter);

}  // namespace quern::hub
