#pragma once

#include <memory>
#include <span>
#include <string>

#include "cli/options.h"

namespace quern::cli {

class ModelArgument;

class Command {
 public:
  virtual ~Command() = default;
  /// Their readers write into this object.
  virtual Options options() = 0;
  /// Fails by throwing.
  virtual void run() = 0;
  /// The model that the command would split over the ranks of a job. Null if it does not run one.
  virtual ModelArgument* model() { return nullptr; }
};

struct NamedCommand {
  std::string name;
  std::string summary;
  std::unique_ptr<Command> command;
};

/// The command that `arguments` name, with its options read. Null if they ask for help or for the
/// version, which has then been printed. Throws `UsageError`.
Command* parse_arguments(std::span<const NamedCommand> commands,
                         std::vector<std::string> arguments);

std::unique_ptr<Command> run_command();
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> pull_command();
std::unique_ptr<Command> list_command();
std::unique_ptr<Command> rm_command();
std::unique_ptr<Command> convert_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> perplexity_command();
std::unique_ptr<Command> logits_command();
std::unique_ptr<Command> tokenize_command();
std::unique_ptr<Command> template_command();
std::unique_ptr<Command> devices_command();
std::unique_ptr<Command> selftest_command();

}  // namespace quern::cli
