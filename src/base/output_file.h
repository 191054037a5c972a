#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "base/descriptor.h"

namespace quern {

/// A file that appears whole or not at all. It is written under a hidden name, which is locked
/// against other writers and removed on failure. What a killed process left there is written over.
class OutputFile {
 public:
  /// Refuses at once unless `expected_bytes` are free. A symbolic link is written through.
  explicit OutputFile(const std::filesystem::path& path, uint64_t expected_bytes = 0);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  /// Syncs the file and gives it its name, in place of any file that had it.
  void commit();

  /// The name that `path` has until it is committed.
  static std::filesystem::path temporary_path(const std::filesystem::path& path);

 private:
  std::filesystem::path path_;
  Descriptor file_;
  bool committed_ = false;
};

}  // namespace quern
