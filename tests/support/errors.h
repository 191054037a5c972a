#pragma once

#include <gmock/gmock.h>

#include <string>

#include "base/error.h"

namespace quern {

/// Matches a callable that throws `Error` with `cause` in its message.
inline auto refuses(const std::string& cause) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(cause));
}

}  // namespace quern
