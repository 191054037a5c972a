#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/report.h"
#include "hub/http.h"

namespace quern::hub {

struct RemoteFile {
  std::string path;
  uint64_t size = 0;
  std::string hash;  ///< SHA-256 of a large file, or else the SHA-1 that Git gives it
};

/// A repository on the hub, pinned to the revision that was newest when it was opened.
class Repository {
 public:
  Repository(std::string name, Access access, const Reporter& reporter);

  const std::string& name() const { return name_; }
  const std::string& revision() const { return revision_; }
  /// Those whose paths are safe to use.
  const std::vector<RemoteFile>& files() const { return files_; }

  /// Fetches `file` from byte `request.from` on; the address is filled in here.
  void fetch(const RemoteFile& file, Http::Request request);

  /// Runs `step`, again after each transient error, until it fails several times in a row without
  /// raising `reached`.
  static void persist(const std::function<void()>& step, const uint64_t& reached,
                      const Reporter& reporter);

 private:
  struct Page {
    std::string body;
    std::string next;
  };
  Page get_page(const std::string& url, const Reporter& reporter);
  void check_status(long status, std::string_view what) const;

  std::string name_;
  Http http_;
  std::string revision_;
  std::vector<RemoteFile> files_;
};

}  // namespace quern::hub
