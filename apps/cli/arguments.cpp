// The one file that includes CLI11, which is slow to compile.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cctype>

#include "base/report.h"
#include "cli/command.h"
#include "cli/console.h"

namespace quern::cli {
namespace {

std::string overview(std::span<const NamedCommand> commands) {
  std::string text = "Quern runs quantized language models.\n\nUsage: quern COMMAND [OPTIONS]\n\n";
  for (const NamedCommand& entry : commands) {
    text += fmt::format("  {:<12}{}\n", entry.name, entry.summary);
  }
  return text + "\n`quern COMMAND --help` lists a command's options.\n";
}

/// CLI11's own help cannot show names such as -ctk.
std::string help(const NamedCommand& entry, const Options& options) {
  constexpr size_t kColumn = 28;
  std::string usage = "quern " + entry.name;
  std::string lines;
  for (const Option& option : options) {
    if (option.help.empty()) continue;
    if (option.positional() || option.required) usage += " " + option.names.front();
    if (!option.positional() && option.required)
      usage += option.spelling.substr(option.spelling.rfind(' '));
    std::string spelled = option.spelling;
    if (spelled.size() >= kColumn) spelled += "\n" + std::string(kColumn + 2, ' ');
    lines += fmt::format("  {:<{}}{}\n", spelled, kColumn, option.help);
  }
  if (!lines.empty()) usage += " [OPTIONS]\n\n" + lines.substr(0, lines.size() - 1);
  return fmt::format("{}.\n\nUsage: {}\n", entry.summary, usage);
}

/// llama.cpp has names such as -ctk, which CLI11 would read as -c tk. They get a second dash.
std::string for_cli11(const std::string& name) {
  return name.size() > 2 && name[0] == '-' && std::isalpha(static_cast<unsigned char>(name[1])) &&
                 !std::isdigit(static_cast<unsigned char>(name[2]))
             ? "-" + name
             : name;
}

void respell(std::vector<std::string>& arguments, const Options& options) {
  for (size_t i = 0; i < arguments.size() && arguments[i] != "--"; ++i) {
    const std::string name = arguments[i].substr(0, arguments[i].find('='));
    if (!name.starts_with('-') || name == "-h" || name == "--help") continue;
    const auto named = std::ranges::find_if(
        options, [&](const Option& option) { return std::ranges::count(option.names, name) > 0; });
    require_usage(named != options.end() || !for_cli11(name).starts_with("--"),
                  "there is no option {}", quote(name));
    const bool value_follows = named != options.end() && !named->is_flag() && name == arguments[i];
    arguments[i] = for_cli11(arguments[i]);
    if (value_follows) ++i;
  }
}

void declare(CLI::App& app, const Option& option) {
  std::string names;
  for (const std::string& name : option.names) names += for_cli11(name) + ",";
  const auto read = [&option](const std::string& value) {
    try {
      option.read(value);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}: {}", option.names.front(), error.what()));
    }
  };
  if (option.is_flag()) {
    app.add_flag_callback(names, [read] { read(""); })->disable_flag_override();
    return;
  }
  CLI::Option* added = app.add_option(names)->each(read)->required(option.required);
  if (option.repeatable) added->take_all();
  if (option.repeatable && option.positional()) added->expected(1, -1)->allow_extra_args();
}

/// False if the arguments ask for help.
bool read_options(const Options& options, std::vector<std::string> arguments) {
  CLI::App app;
  for (const Option& option : options) declare(app, option);
  respell(arguments, options);
  std::ranges::reverse(arguments);
  try {
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    return false;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  return true;
}

}  // namespace

Command* parse_arguments(std::span<const NamedCommand> commands,
                         std::vector<std::string> arguments) {
  if (arguments.empty()) {
    print_aside(overview(commands));
    throw UsageError("name a command");
  }
  if (arguments[0] == "help" && arguments.size() > 1) arguments = {arguments[1], "--help"};
  const std::string name = arguments[0];
  if (name == "--version" || name == "-h" || name == "--help" || name == "help") {
    print(name == "--version" ? "quern " QUERN_VERSION "\n" : overview(commands));
    return nullptr;
  }
  const auto entry = std::ranges::find(commands, name, &NamedCommand::name);
  require_usage(entry != commands.end(), "there is no command {}", quote(name));
  const Options options = entry->command->options();
  if (read_options(options, {arguments.begin() + 1, arguments.end()})) return entry->command.get();
  print(help(*entry, options));
  return nullptr;
}

}  // namespace quern::cli
