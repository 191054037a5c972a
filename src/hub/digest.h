#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/report.h"
#include "hub/repository.h"

namespace quern::hub {

/// Sixteen hexadecimal digits that stand for `text` in a folder's name.
std::string short_digest(std::string_view text);

/// Whether there is a file at `path` with the size and hash that the hub lists for `file`.
bool matches(const std::filesystem::path& path, const RemoteFile& file, const Reporter& reporter);

}  // namespace quern::hub
