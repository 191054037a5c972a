#include <algorithm>
#include <array>
#include <new>

#include "cli/command.h"
#include "cli/completion.h"
#include "cli/console.h"
#include "cli/job.h"
#include "cli/signals.h"

namespace quern::cli {
namespace {

auto all_commands() {
  return std::to_array<NamedCommand>({
      {"run", "Chat with a model, or answer one prompt", run_command()},
#ifdef QUERN_SERVER
      {"serve", "Serve a model over HTTP, in OpenAI's and Anthropic's protocols", serve_command()},
#endif
      {"pull", "Fetch a model from the Hugging Face hub", pull_command()},
      {"list", "List the models in the cache", list_command()},
      {"rm", "Delete models from the cache", rm_command()},
      {"convert", "Write a checkpoint or GGUF file as a GGUF file of any type", convert_command()},
      {"inspect", "Show a model's metadata, tensor types, plan and memory", inspect_command()},
      {"bench", "Time the reading of prompts and the generating of tokens", bench_command()},
      {"perplexity", "Measure how well a model predicts a text", perplexity_command()},
      {"logits", "Write the logits of given tokens as a .npy file", logits_command()},
      {"tokenize", "Print a text's token ids", tokenize_command()},
      {"template", "Print the prompt for a chat-completions request", template_command()},
      {"devices", "List the devices that can run models", devices_command()},
      {"selftest", "Check a device's kernels against the reference", selftest_command()},
  });
}

int run(const std::vector<std::string>& arguments) {
  const auto commands = all_commands();
  try {
    if (!arguments.empty() && arguments[0] == "complete") {
      print_completions(commands, std::span(arguments).subspan(1));
    } else if (Command* command = parse_arguments(commands, arguments)) {
      run_as_rank(*command);
    }
    return 0;
  } catch (const UsageError& error) {
    const bool named =
        !arguments.empty() && std::ranges::count(commands, arguments[0], &NamedCommand::name) > 0;
    note(fmt::format("{} (see `quern {}--help`)", error.what(), named ? arguments[0] + " " : ""));
    return 2;
  }
}

}  // namespace
}  // namespace quern::cli

int main(int count, char** words) {
  using namespace quern::cli;
  try {
    handle_signals();
    reserve_standard_streams();
    return run({words + std::min(count, 1), words + count});
  } catch (const std::bad_alloc&) {
    note("out of memory; try a smaller context (-c) or a smaller model");
  } catch (const std::exception& error) {
    note(error.what());
  }
  return 1;
}
