#include "base/source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <mutex>
#include <optional>
#include <system_error>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/report.h"

namespace quern {
namespace {

class FileSource final : public Source {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit FileSource(const std::filesystem::path& path) : file_(path, O_RDONLY | O_NONBLOCK) {
    struct stat status{};
    if (fstat(file_.get(), &status) != 0) file_.fail_to("read");
    require(S_ISREG(status.st_mode), "{} is not a regular file", quote(path.native()));
    size_ = status.st_size;
  }

  uint64_t size() const override { return size_; }

  void read(uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const size_t wanted = std::min<size_t>(out.size(), INT_MAX);  // macOS refuses more
      const ssize_t got = pread(file_.get(), out.data(), wanted, static_cast<off_t>(offset));
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) file_.fail_to("read");
      if (got == 0) fail("{} ends early, at byte {}", quote(file_.path().native()), offset);
      out = out.subspan(got);
      offset += got;
    }
  }

#ifdef O_DIRECT
  // What a direct read cannot deliver, a plain one delivers or explains.
  std::span<std::byte> read_direct(uint64_t offset, size_t bytes, std::byte* room) const override {
    constexpr size_t kBlock = kDirectSlack / 2;
    std::call_once(reopening_, [this] {
      try {
        direct_.emplace(fmt::format("/proc/self/fd/{}", file_.get()), O_RDONLY | O_DIRECT);
      } catch (const Error&) {
        direct_.reset();  // not every file system has direct reads
      }
    });
    const size_t lead = offset % kBlock;
    const bool delivered = direct_ && pread(direct_->get(), room, round_up(lead + bytes, kBlock),
                                            offset - lead) >= static_cast<ssize_t>(lead + bytes);
    return delivered ? std::span(room + lead, bytes) : Source::read_direct(offset, bytes, room);
  }
#endif

 private:
  Descriptor file_;
  mutable std::once_flag reopening_;
  mutable std::optional<Descriptor> direct_;
  uint64_t size_ = 0;
};

class MemorySource final : public Source {
 public:
  explicit MemorySource(std::vector<std::byte> bytes) : bytes_(std::move(bytes)) {}

  uint64_t size() const override { return bytes_.size(); }

  void read(uint64_t offset, std::span<std::byte> out) const override {
    require(offset <= size() && out.size() <= size() - offset, "data ends early, at byte {}",
            size());
    std::copy_n(bytes_.data() + offset, out.size(), out.data());
  }

 private:
  std::vector<std::byte> bytes_;
};

std::string read_to_end(int fd, std::string_view name, uint64_t limit) {
  std::string text;
  std::array<char, 1 << 16> piece;
  while (const ssize_t got = read(fd, piece.data(), piece.size())) {
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail("cannot read {}: {}", name, std::generic_category().message(errno));
    if (text.size() + got > limit) {
      fail("{} is larger than the limit of {}", name, format_bytes(limit));
    }
    text.append(piece.data(), got);
  }
  return text;
}

}  // namespace

std::shared_ptr<const Source> open_source(const std::filesystem::path& path) {
  return std::make_shared<FileSource>(path);
}

std::shared_ptr<const Source> memory_source(std::vector<std::byte> bytes) {
  return std::make_shared<MemorySource>(std::move(bytes));
}

std::string read_file(const std::filesystem::path& path, uint64_t limit) {
  return read_to_end(Descriptor(path, O_RDONLY).get(), quote(path.native()), limit);
}

std::string read_standard_input(uint64_t limit) {
  return read_to_end(STDIN_FILENO, "standard input", limit);
}

}  // namespace quern
