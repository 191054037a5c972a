#include "cli/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

#include "base/error.h"

namespace quern::cli {
namespace {

std::atomic<int> deferrals = 0;
std::atomic<int> waiting_signal = 0;

void on_stop(int signal) {
  if (deferrals > 0 && signal != SIGQUIT) {
    if (signal != SIGINT || waiting_signal == 0) waiting_signal = signal;
    return;
  }
  // On a terminal, the cursor stands behind "^C" or a progress bar.
  std::string_view line = "\nquern: interrupted\n";
  if (isatty(STDERR_FILENO) == 0) line.remove_prefix(1);
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  _exit(1);
}

}  // namespace

void handle_signals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGXCPU}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // as under nohup
    action.sa_flags = SA_RESTART;
    action.sa_handler = on_stop;
    sigaction(signal, &action, nullptr);
  }
}

DeferredStop::DeferredStop() { ++deferrals; }
DeferredStop::~DeferredStop() { --deferrals; }

bool stop_requested() { return waiting_signal != 0; }

void check_stop() { require(!stop_requested(), "interrupted"); }

bool take_ctrl_c() {
  if (int expected = SIGINT; waiting_signal.compare_exchange_strong(expected, 0)) return true;
  check_stop();
  return false;
}

}  // namespace quern::cli
