#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

namespace quern::cli {

/// Reads messages from the terminal on standard input, with editing and a history that is never
/// written to disk. Pasted text keeps its lines, and Alt-Enter starts a new one.
class LineEditor {
 public:
  LineEditor();

  /// The next message, without its last line end. Empty after Ctrl-C, and none after Ctrl-D.
  /// Needs a `DeferredStop`.
  std::optional<std::string> read();

 private:
  FILE* screen_;
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
};

}  // namespace quern::cli
