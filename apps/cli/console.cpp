#include "cli/console.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <mutex>

#include "base/descriptor.h"
#include "base/error.h"
#include "cli/signals.h"

namespace quern::cli {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// Spells out control characters as JSON does, but for tabs and line ends.
std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
    const utf8proc_ssize_t length = utf8proc_iterate(bytes, std::ssize(text), &code);
    if (length < 0) {
      shown += "\uFFFD";
    } else if (code == '\n' || code == '\t' || utf8proc_category(code) != UTF8PROC_CATEGORY_CC) {
      shown += text.substr(0, length);
    } else if (code != '\r') {
      shown += fmt::format("\\u{:04x}", code);
    }
    text.remove_prefix(std::max<utf8proc_ssize_t>(length, 1));
  }
  return shown;
}

/// One line of a terminal, redrawn in place. A job that ends at once never shows one.
class ProgressBar {
 public:
  void update(std::string_view what, uint64_t done, uint64_t total) {
    const Clock::time_point now = Clock::now();
    if (what != what_) {
      what_ = what;
      started_ = now;
      done_at_start_ = done;
    }
    if (total > 0 && done >= total) return clear();
    if (now < next_draw_) return;
    if (next_draw_ != Clock::time_point()) draw(figures(done, total, now - started_));
    next_draw_ = now + 100ms;
  }

  void clear() {
    if (drawn_) write_all(STDERR_FILENO, "\r\033[K");
    drawn_ = false;
    next_draw_ = {};
  }

 private:
  std::string figures(uint64_t done, uint64_t total, Clock::duration elapsed) const {
    constexpr size_t kWidth = 20;
    if (total == 0) return " ...";
    const double share = static_cast<double>(done) / static_cast<double>(total);
    const std::string bar(static_cast<size_t>(share * kWidth), '#');
    std::string text = fmt::format(" [{:.<{}}] {:3.0f}%", bar, kWidth, share * 100);
    if (elapsed > 2s && done > done_at_start_) {
      const double left = elapsed / 1.0s * (total - done) / (done - done_at_start_);
      text += left < 100 ? fmt::format(", {:.0f} s left", left)
                         : fmt::format(", {:.0f} min left", left / 60);
    }
    return text;
  }

  void draw(const std::string& figures) {
    winsize size{};
    const bool sized = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
    const size_t width = (sized ? size.ws_col : 80) - 1;
    const std::string label = what_.substr(0, width - std::min(width, figures.size()));
    const std::string line = printable(label) + figures.substr(0, width);
    drawn_ = write_all(STDERR_FILENO, "\r" + line + "\033[K");
  }

  std::string what_;
  Clock::time_point started_;
  uint64_t done_at_start_ = 0;
  Clock::time_point next_draw_;
  bool drawn_ = false;
};

ProgressBar progress_bar;
/// Guards the bar, and keeps the lines of the server's threads apart.
std::mutex printing;

}  // namespace

void reserve_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // Read-only, so that results written there still fail.
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

void print(std::string_view text) {
  static const bool terminal = isatty(STDOUT_FILENO) != 0;
  const std::scoped_lock lock(printing);
  progress_bar.clear();
  if (!(terminal ? write_all(STDOUT_FILENO, printable(text)) : write_all(STDOUT_FILENO, text))) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_aside(std::string_view text) {
  const std::scoped_lock lock(printing);
  progress_bar.clear();
  write_all(STDERR_FILENO, printable(text));
}

void note(std::string_view line) noexcept try {
  std::string text = fmt::format("quern: {}", line);
  std::ranges::replace(text, '\n', ' ');
  print_aside(text + "\n");
} catch (const std::exception&) {
  write_all(STDERR_FILENO, "quern: out of memory\n");
}

void show_progress(std::string_view what, uint64_t done, uint64_t total) {
  const std::scoped_lock lock(printing);
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  if (terminal) progress_bar.update(what, done, total);
}

Reporter console_reporter() {
  return {.note = note,
          .progress =
              [](std::string_view what, uint64_t done, uint64_t total) {
                check_stop();
                show_progress(what, done, total);
              },
          .detail = note};
}

std::string format_table(const std::vector<Row>& rows, std::string_view alignment, bool markdown) {
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += markdown ? "| " : i > 0 ? " " : "";
      text += alignment[i] == '<' ? fmt::format("{:<{}} ", row[i], widths[i])
                                  : fmt::format("{:>{}} ", row[i], widths[i]);
    }
    if (markdown) text += "|";
    text.erase(text.find_last_not_of(' ') + 1).push_back('\n');
    if (!markdown || &row != &rows.front()) continue;
    for (size_t i = 0; i < row.size(); ++i) {
      text += "|" + std::string(widths[i] + 1, '-') + (alignment[i] == '<' ? "-" : ":");
    }
    text += "|\n";
  }
  return text;
}

}  // namespace quern::cli
