// The program never ends by a signal that it can catch.
#pragma once

namespace quern::cli {

/// Makes a closed pipe or a file-size limit an error of the write that meets it, and a request to
/// stop (Ctrl-C, SIGTERM, SIGHUP, SIGQUIT) an exit with status 1.
void handle_signals();

/// While one exists, a request to stop waits to be picked up, so that a job can tidy up first.
/// SIGQUIT alone does not wait.
class DeferredStop {
 public:
  DeferredStop();
  DeferredStop(const DeferredStop&) = delete;
  DeferredStop& operator=(const DeferredStop&) = delete;
  ~DeferredStop();
};

bool stop_requested();

/// Throws if a request to stop is waiting.
void check_stop();

/// Whether Ctrl-C was pressed, which is then forgotten. Throws for any other request to stop.
bool take_ctrl_c();

}  // namespace quern::cli
