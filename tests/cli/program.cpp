#include "cli/program.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "gguf/writer.h"
#include "support/tiny_model.h"

namespace quern::cli {
namespace {

[[noreturn]] void become_quern(const TempDir& home, const TempDir& streams, Arguments arguments,
                               const Surroundings& around) {
  const auto stream = [&](const char* name, int given) {
    // The first terminal that a new session opens becomes the one whose Ctrl-C it gets.
    if (!around.terminal.empty()) return open(around.terminal.c_str(), O_RDWR);
    return given >= 0 ? given : open((streams / name).c_str(), O_RDWR);
  };
  setsid();
  dup2(stream("in", around.in), STDIN_FILENO);
  dup2(stream("out", around.out), STDOUT_FILENO);
  dup2(stream("err", -1), STDERR_FILENO);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
  const auto limit = [](auto resource, rlim_t most) {
    const rlimit both = {most, most};
    if (most != RLIM_INFINITY) setrlimit(resource, &both);
  };
#ifndef QUERN_SANITIZED  // a sanitizer reserves terabytes of addresses
  limit(RLIMIT_AS, around.memory);
#endif
  limit(RLIMIT_FSIZE, around.file_size);
  setenv("XDG_CACHE_HOME", (home / "cache").c_str(), 1);
  setenv("HOME", home.path().c_str(), 1);
  setenv("HF_HUB_OFFLINE", "1", 1);
  setenv("TERM", "xterm", 1);
  setenv("LC_ALL", "C", 1);

  arguments.insert(arguments.begin(), QUERN_PROGRAM);
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(), [](std::string& word) { return word.data(); });
  execv(QUERN_PROGRAM, words.data());
  _exit(127);
}

}  // namespace

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void PrintTo(const Outcome& outcome, std::ostream* stream) {
  *stream << "status " << outcome.status << ", out " << quote(outcome.out) << ", err:\n"
          << outcome.err;
}

Process::Process(const TempDir& home, const Arguments& arguments,
                 const Surroundings& surroundings) {
  streams_.write("in", surroundings.input);
  streams_.write("out", "");
  streams_.write("err", "");
  id_ = fork();
  require(id_ >= 0, "cannot fork");
  if (id_ == 0) become_quern(home, streams_, arguments, surroundings);
}

Process::~Process() {
  if (id_ == 0) return;
  send(SIGKILL);
  waitpid(id_, nullptr, 0);
}

void Process::send(int signal) const {
  if (id_ > 0) kill(id_, signal);
}

Outcome Process::wait() {
  int status = 0;
  rusage usage{};
  wait4(std::exchange(id_, 0), &status, 0, &usage);
  const auto seconds = [](timeval time) { return time.tv_sec + time.tv_usec / 1e6; };
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          .out = read_file(streams_ / "out", 1 << 26),
          .err = read_file(streams_ / "err", 1 << 26),
          .seconds = seconds(usage.ru_utime) + seconds(usage.ru_stime)};
}

Cli::Cli() : model(save("tiny.gguf", TinyModel{}.file())) {}

std::string Cli::output(const Arguments& arguments, const Surroundings& surroundings) const {
  const Outcome outcome = quern(arguments, surroundings);
  EXPECT_EQ(outcome.status, 0) << testing::PrintToString(arguments) << "\n" << outcome.err;
  return outcome.out;
}

std::string Cli::save(std::string_view name, const gguf::File& file) const {
  gguf::write(home / name, file);
  return home / name;
}

gguf::File parrot(char byte, int context) {
  constexpr int kFirstByteToken = 4;
  const TinyModel tiny{.layers = 1, .context = context};
  gguf::File file = tiny.file();
  const auto set = [&](const std::string& name, const std::vector<float>& values) {
    file.tensors[name] = float_tensor(name, file.tensors.at(name).shape, values);
  };
  // Every token is embedded as ones, the layer adds nothing, and one row of the head sums them.
  std::vector<float> table(static_cast<size_t>(TinyModel::kVocabulary) * tiny.width, 1);
  set("token_embd.weight", table);
  for (const char* name : {"blk.0.attn_output.weight", "blk.0.ffn_down.weight"}) {
    set(name, std::vector<float>(file.tensors.at(name).shape.weights()));
  }
  std::ranges::fill(table, 0);
  std::fill_n(table.begin() + (kFirstByteToken + byte) * tiny.width, tiny.width, 1);
  set("output.weight", table);
  return file;
}

}  // namespace quern::cli
