// The two ways in which a model gets into the cache. Neither does anything if it is there already.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "base/report.h"
#include "hub/cache.h"
#include "hub/repository.h"

namespace quern::hub {

constexpr const char* kCheckpoint = "checkpoint";

Entry store_download(LockedShelf& shelf, Repository& repository, const std::string& variant,
                     std::span<const RemoteFile> files, const Reporter& reporter);

/// A folder with a checkpoint, and a digest that changes whenever the checkpoint does.
struct Checkpoint {
  std::filesystem::path folder;
  std::string version;

  static Checkpoint local(const std::filesystem::path& folder);
};

/// The conversion of this very version, or null.
const Entry* find_conversion(const Shelf& shelf, const Checkpoint& source, const std::string& type);

Entry store_conversion(LockedShelf& shelf, const Checkpoint& source, const std::string& type,
                       const Reporter& reporter);

}  // namespace quern::hub
