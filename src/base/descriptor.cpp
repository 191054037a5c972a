#include "base/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/report.h"

namespace quern {

Descriptor::Descriptor(std::filesystem::path path, int flags)
    : path_(std::move(path)), fd_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (fd_ < 0) fail_to("open");
}

Descriptor::~Descriptor() { close(fd_); }

void Descriptor::fail_to(std::string_view action) const {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, quote(path_.native()), reason);
}

}  // namespace quern
