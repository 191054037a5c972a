#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/environment.h"

namespace quern::hub {

/// A failure that another try may mend: a broken connection, or a busy server.
class TransientError : public Error {
 public:
  using Error::Error;
};

/// GET requests, over a connection that stays open. The token goes to the endpoint's scheme, host
/// and port alone, and messages name hosts but not addresses, which may hold secrets.
class Http {
 public:
  explicit Http(Access access);

  struct Request {
    std::string url;
    uint64_t from = 0;  ///< the first byte wanted
    /// Gets a successful answer's bytes with their offset. A server may start again from 0.
    std::function<void(uint64_t offset, std::string_view bytes)> receive;
    /// Called at least once a second. Like `receive`, it may throw to cancel.
    std::function<void()> tick;
  };

  struct Response {
    long status = 0;
    std::string next_page;  ///< from the Link header
  };

  /// Follows redirects.
  Response get(const Request& request);

  const Access& access() const { return access_; }

  /// `path` with all but its slashes escaped for an address.
  static std::string escape_path(std::string_view path);

 private:
  long get_once(const std::string& url, const Request& request);

  Access access_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace quern::hub
