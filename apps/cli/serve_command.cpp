#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "cli/signals.h"
#include "cli/steering.h"
#include "cli/text_input.h"
#include "server/server.h"
#include "text/utf8.h"

namespace quern::cli {
namespace {

/// Adds the keys that `separator` parts. With none, the server would be open when it was meant to
/// be guarded, as when a shell's variable is unset.
void add_keys(std::vector<std::string>& keys, const std::string& text, char separator,
              std::string_view source) {
  const size_t before = keys.size();
  std::istringstream list(text::to_valid_utf8(text));
  for (std::string item; std::getline(list, item, separator);) {
    const std::string_view key = text::trim_start(text::trim_end(item));
    const bool comment = separator == '\n' && key.starts_with('#');
    if (!key.empty() && !comment) keys.emplace_back(key);
  }
  require_usage(keys.size() > before, "{} holds no key", source);
}

Reader append_to(std::vector<std::string>& list) {
  return [&list](const std::string& value) { list.push_back(value); };
}

/// Each connection is an open file, and the usual limit of 1,024 is below the server's own.
void raise_file_limit() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  const rlim_t enough = 2 * server::kMaxConnections;
  files.rlim_cur = std::max(files.rlim_cur, std::min(files.rlim_max, enough));
  setrlimit(RLIMIT_NOFILE, &files);
}

/// A file's name or a folder's, without where it lies; or the hub's name.
std::string public_name(const std::string& name) {
  std::error_code error;
  const std::filesystem::path path = std::filesystem::absolute(name, error).lexically_normal();
  if (!std::filesystem::exists(path, error)) return name;
  return (path.has_filename() ? path : path.parent_path()).filename();
}

class Serve final : public Command {
 public:
  Serve() { server_.log = note; }

  Options options() override {
    return model_.options() + network_options() + serving_options() + steering_.options();
  }

  ModelArgument* model() override { return &model_; }

  void run() override {
    model_.check();
    read_keys();
    raise_file_limit();
    std::optional<Service> service;
    std::optional<server::Model> model;
    server::Server server(server_);
    note(fmt::format("listening on {}", server.url()));
    load(service, model);
    std::optional<DeferredStop> so_that_open_requests_finish(std::in_place);
    server.serve(*model, [&] {
      if (!stop_requested()) return false;
      so_that_open_requests_finish.reset();  // a second request to stop does not wait
      return true;
    });
  }

 private:
  Options network_options() {
    server::AccessOptions& access = server_.access;
    return {
        Option("--host HOST", "the address to listen on (default: 127.0.0.1)", store(server_.host)),
        Option("--port N", "(default: 8080; 0 takes a free one)", integer(server_.port, 0, 65535)),
        repeatable(
            Option("--api-key KEY", "that requests must bring; also QUERN_API_KEY",
                   [&](const std::string& keys) { add_keys(access.keys, keys, ',', "it"); })),
        Option("--api-key-file FILE", "with a key on each line", store(key_file_)),
        Option("--no-api-key", "let other machines in without a key", assign(access.keyless)),
        repeatable(Option("--allow-host NAME", "a further name to answer to on loopback",
                          append_to(access.hosts))),
        repeatable(Option("--allow-origin URL", "another site whose pages may call the server",
                          append_to(access.origins))),
        Option("-to, --timeout SECONDS", "for a client that stalls (default: 30)",
               [this](const std::string& text) {
                 server_.patience = std::chrono::seconds(parse_integer(text, 1, 86400));
               }),
    };
  }

  Options serving_options() {
    LoadOptions& load = model_.load;
    return {
        Option("--kv-tokens N", "the cache that all requests share (default: by memory)",
               [&](const std::string& text) { load.cache_tokens = parse_integer(text, 0); }),
        Option("-np, --parallel N", "the answers that run at a time (default: 64, if they fit)",
               [&](const std::string& text) {
                 load.sequences = parse_integer(text, 1, kMaxSequences);
               }),
        Option("--snapshots N", "of recurrent state and windows (default: 32, if they fit)",
               [&](const std::string& text) {
                 load.snapshots = parse_integer(text, 0, kMaxSequences);
               }),
        Option("--queue N", "the answers that may wait (default: 1024)",
               integer(server_.queue, 0, 1 << 20)),
        Option("-a, --alias NAME", "the model's name in /v1/models", store(alias_)),
        template_option(template_file_),
        Option("--chat-template-kwargs JSON", "variables for the template",
               [this](const std::string& text) {
                 const std::optional<server::Field> object = server::Field::try_parse(text);
                 require_usage(object.has_value(), "{} is not a JSON object", quote(text));
                 variables_.update(object->json());
               }),
        Option("-rea, --reasoning on|off|auto", "whether the model thinks, unless a request says",
               [this](const std::string& text) {
                 const std::string word = parse_choice(text, {"on", "off", "auto"});
                 if (word != "auto") variables_.set("enable_thinking", word == "on");
               }),
        without_effect("--jinja", "templates are always Jinja"),
        without_effect("--metrics", "/metrics is always there"),
        without_effect("-cb, --cont-batching", "batching is always continuous"),
        without_effect("-kvu, --kv-unified", "all requests always share one cache"),
        without_effect("--cache-reuse N", "common prefixes are always reused"),
        without_effect("--threads-http N", "each connection has a thread"),
        without_effect("--no-context-shift", "a context is never shifted"),
    };
  }

  void read_keys() {
    std::vector<std::string>& keys = server_.access.keys;
    if (key_file_) add_keys(keys, read_text(*key_file_), '\n', quote(*key_file_));
    for (const char* name : {"QUERN_API_KEY", "LLAMA_API_KEY"}) {
      const char* value = std::getenv(name);
      if (value != nullptr && keys.empty()) add_keys(keys, value, ',', name);
    }
    require_usage(keys.empty() || !server_.access.keyless,
                  "--no-api-key contradicts the key from an option or the environment");
  }

  void load(std::optional<Service>& service, std::optional<server::Model>& model) const {
    const ModelFile file = model_.open();
    const text::Tokenizer tokenizer(file.gguf.metadata, console_reporter());
    std::optional<server::Templates> templates;
    try {
      templates.emplace(file.gguf.metadata, read_template(template_file_));
    } catch (const Error& error) {
      if (template_file_) throw;
      note(fmt::format("only /v1/completions will answer: {}", error.what()));
    }
    const Stopwatch watch;
    service.emplace(file.gguf, model_.load, console_reporter());
    file.note_loaded(service->engine(), watch);
    const GenerateOptions& given = steering_.generation;
    const server::Defaults defaults = {
        .model = text::to_valid_utf8(alias_.value_or(public_name(file.name))),
        .sampler = steering_.sampler(service->engine()),
        .seed = given.seed,
        .max_tokens = given.max_tokens,
        .stops = given.stream.stops,
        .variables = variables_};
    model.emplace(server::Model{*service, tokenizer, templates, defaults});
  }

  ModelArgument model_;
  Steering steering_;
  server::ServerOptions server_;
  std::optional<std::string> key_file_;
  std::optional<std::string> alias_;
  std::optional<std::string> template_file_;
  server::Json variables_ = server::Json::object();
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace quern::cli
