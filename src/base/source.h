#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace quern {

/// Bytes that any thread can read at any offset. Files are read, not mapped: a file that shrinks
/// gives an error instead of a signal, and its pages never count towards the process's memory.
class Source {
 public:
  virtual ~Source() = default;
  virtual uint64_t size() const = 0;
  /// Fills all of `out`, or throws.
  virtual void read(uint64_t offset, std::span<std::byte> out) const = 0;

  /// Reads past the system's cache of files, where it can, and returns where the bytes are. `room`
  /// is aligned to a page, and `kDirectSlack` longer than they.
  virtual std::span<std::byte> read_direct(uint64_t offset, size_t bytes, std::byte* room) const {
    read(offset, {room, bytes});
    return {room, bytes};
  }
  static constexpr size_t kDirectSlack = 2 * 4096;
};

/// Opens a regular file.
std::shared_ptr<const Source> open_source(const std::filesystem::path& path);
std::shared_ptr<const Source> memory_source(std::vector<std::byte> bytes);

/// A whole file, or pipe, of at most `limit` bytes.
std::string read_file(const std::filesystem::path& path, uint64_t limit);
std::string read_standard_input(uint64_t limit);

}  // namespace quern
