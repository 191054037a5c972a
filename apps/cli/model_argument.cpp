#include "cli/model_argument.h"

#include <fmt/ranges.h>

#include "base/thread_pool.h"
#include "cli/console.h"
#include "cli/text_input.h"
#include "engine/devices.h"
#include "hub/convert.h"
#include "hub/resolve.h"

namespace quern::cli {
namespace {

Reader cache_format(Format& format) {
  return [&format](const std::string& value) {
    format = *format_from_name(parse_choice(value, {"f16", "q8_0"}));
  };
}

Reader size(uint64_t& bytes) {
  return [&bytes](const std::string& value) { bytes = parse_size(value); };
}

Options llama_cpp_habits() {
  constexpr const char* kFitted = "--device and --gpu-memory choose where a model runs";
  return {
      without_effect("-fa, --flash-attn ON", "attention is always tiled"),
      without_effect("-mmp ON", "weights are always read, never mapped"),
      without_effect("--no-mmap", "weights are always read, never mapped"),
      without_effect("-b, --batch-size N", "-ub sets the tokens of a step"),
      without_effect("-ngl, --gpu-layers, --n-gpu-layers N", kFitted),
      without_effect("-ncmoe, --n-cpu-moe N", kFitted),
      without_effect("-cmoe, --cpu-moe", kFitted),
      without_effect("-ot, --override-tensor PATTERN", kFitted),
  };
}

}  // namespace

ModelFile ModelFile::open(const std::string& name, const std::string& type) {
  const auto path = hub::resolve(name, {.type = type, .reporter = console_reporter()});
  return {name, path, gguf::open(path)};
}

std::unique_ptr<Engine> ModelFile::load(const LoadOptions& options) const {
  const Stopwatch watch;
  auto engine = std::make_unique<Engine>(gguf, options, console_reporter());
  note_loaded(*engine, watch);
  return engine;
}

void ModelFile::note_loaded(const Engine& engine, const Stopwatch& watch) const {
  note(fmt::format("loaded {} ({}, {}, context {}) in {:.2f} s on {} ({})", name,
                   engine.model().architecture, format_bytes(engine.sizing().memory.weights),
                   engine.context(), watch.seconds(), engine.backend().name(),
                   engine.backend().description()));
}

text::ChatTemplate ModelFile::chat_template(const std::optional<std::string>& file) const {
  return text::ChatTemplate(gguf.metadata, read_template(file));
}

std::optional<std::string> read_template(const std::optional<std::string>& file) {
  if (!file) return std::nullopt;
  return read_text(*file, LineEnds::Unix, text::kMaxTemplateBytes);
}

Options ModelArgument::naming_options() {
  const Reader add_name = [this](const std::string& name) { names_.push_back(name); };
  return {
      Option("MODEL", "a GGUF file, a checkpoint's folder, or owner/repo[:QUANT]", add_name),
      Option("-m, --model, -hf, -hfr, --hf-repo MODEL", "", add_name),
      type_option(type_),
  };
}

Options ModelArgument::loading_options() {
  return {
      device_option(load.device),
      threads_option(load.threads),
      Option("-c, --ctx-size N", "the context, in tokens (default: the model's own)",
             integer(load.context, 0, kMaxContext)),
      Option("-ctk, --cache-type-k TYPE", "of the cache's keys: f16 (default) or q8_0",
             cache_format(load.key_format)),
      Option("-ctv, --cache-type-v TYPE", "of its values", cache_format(load.value_format)),
      Option("--memory SIZE", "the most memory to take, such as 8G (default: what is available)",
             size(load.memory)),
      Option("--gpu-memory SIZE", "the same for the GPU", size(load.gpu_memory)),
      Option("-ub, --ubatch-size N", "the most tokens in a step (default: the device's best)",
             integer(load.step_tokens, 1, kMaxContext)),
  };
}

Options ModelArgument::options() {
  return naming_options() + loading_options() + llama_cpp_habits();
}

Options ModelArgument::metadata_options() {
  Options options = naming_options();
  for (const Option& option : loading_options()) {
    options.push_back(without_effect(option.spelling, "this command does not run the model"));
  }
  return options;
}

void ModelArgument::check() const {
  require_usage(!names_.empty(), "name a MODEL");
  require_usage(names_.size() == 1, "name one MODEL, not both {} and {}", quote(names_.front()),
                quote(names_.back()));
}

ModelFile ModelArgument::open() const {
  check();
  // A missing device is refused now, not after a long download.
  if (load.device != "auto") open_device(load.device, 1);
  return ModelFile::open(names_.front(), type_);
}

Option type_option(std::string& type) {
  const std::vector<std::string> types = hub::conversion_types();
  return Option("--type, --outtype TYPE",
                fmt::format("to convert to: {} (default: q8_0)", fmt::join(types, ", ")),
                choice(type, types));
}

Option threads_option(int& threads) {
  return Option("-t, --threads N", "(default: one for each physical core)",
                [&threads](const std::string& value) {
                  threads = std::max(parse_integer(value, -1, kMaxThreads), 0);
                });
}

Option device_option(std::string& device) {
  return Option("-dev, --device NAME", "auto (default), cpu, or one that `quern devices` lists",
                store(device));
}

Option template_option(std::optional<std::string>& file) {
  return Option("--chat-template-file FILE", "a Jinja template in place of the model's own",
                store(file));
}

}  // namespace quern::cli
