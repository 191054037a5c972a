// The cache has a shelf for each repository or local checkpoint. docs/hub.md shows its layout.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"
#include "base/report.h"

namespace quern::hub {

/// One download or conversion. It is listed before its first byte is written, so the index knows
/// every file that is Quern's own.
struct Entry {
  std::string variant;  ///< a quant, or "checkpoint"
  std::string version;  ///< a digest of what it is made from
  std::string revision;
  std::map<std::string, uint64_t> files;  ///< with their sizes, once it is complete
  bool converted = false;
  bool complete = false;
};

class Shelf {
 public:
  static Shelf of_repository(const std::string& name);
  static Shelf of_checkpoint(const std::filesystem::path& folder);
  static std::vector<Shelf> all();

  const std::string& name() const { return name_; }
  const std::filesystem::path& folder() const { return folder_; }
  const std::vector<Entry>& entries() const { return entries_; }
  std::filesystem::path folder_of(const Entry& entry) const;
  /// Of a model: its file, or its first shard.
  std::filesystem::path path_of(const Entry& entry) const;

  /// Whether it was completed, and its files are still there.
  bool is_usable(const Entry& entry) const;
  /// The newest usable entry of a variant, or null.
  const Entry* find(std::string_view variant) const;
  uint64_t bytes_of(const Entry& entry) const;

 private:
  friend class LockedShelf;

  Shelf(std::filesystem::path folder, std::string name);
  void load();
  void save() const;
  std::vector<std::filesystem::path> own_files(const Entry& entry) const;

  std::filesystem::path folder_;
  std::string name_;
  std::vector<Entry> entries_;
};

/// A shelf that this process alone may change. The lock dies with the process. Readers need none.
class LockedShelf : public Shelf {
 public:
  /// Waits for the lock.
  LockedShelf(Shelf shelf, const Reporter& reporter);
  LockedShelf(const LockedShelf&) = delete;
  LockedShelf& operator=(const LockedShelf&) = delete;
  /// Leaves no empty shelf behind.
  ~LockedShelf();

  /// Lists `entry` as incomplete and makes its folders. Other unfinished versions of it go.
  void begin(const Entry& entry);
  /// Marks it complete, and only then deletes the version before it.
  void commit(const Entry& entry);
  /// Deletes its files, and returns their size.
  uint64_t remove(const Entry& entry);

 private:
  void remove_other_versions(const Entry& entry, bool usable_too);

  std::unique_ptr<Descriptor> lock_;
};

}  // namespace quern::hub
