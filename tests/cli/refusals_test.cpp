// Whatever goes wrong ends in status 1 or 2 and a line that names the cause, never in a signal.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/descriptor.h"
#include "cli/program.h"
#include "support/tiny_model.h"

namespace quern::cli {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

using Refusals = std::vector<std::pair<Arguments, std::string>>;

TEST_F(Cli, WrongUsageEndsWithStatusTwo) {
  const Refusals refusals = {
      {{"fly"}, "no command \"fly\""},
      {{"run"}, "name a MODEL"},
      {{"run", model, "-m", "other"}, "one MODEL"},
      {{"run", model, "stray"}, "stray"},
      {{"run", model, "--nonsense"}, "no option \"--nonsense\""},
      {{"run", model, "-pg", "1"}, "no option \"-pg\""},
      {{"run", model, "-p"}, "--prompt"},
      {{"run", model, "-p", "a", "-p", "b"}, "--prompt"},
      {{"run", model, "-p", "a", "-f", "b"}, "both"},
      {{"run", model, "-n", "1.5"}, "-n: \"1.5\" is not a whole number"},
      {{"run", model, "-c", "99999999999"}, "is not a whole number"},
      {{"run", model, "-t", "0x2"}, "is not a whole number"},
      {{"run", model, "--seed", "-7"}, "is not a whole number"},
      {{"run", model, "--temp", "0,7"}, "is not a number"},
      {{"run", model, "--temp", "nan"}, "is not a number"},
      {{"run", model, "--memory", "8X"}, "\"8X\" is not a size"},
      {{"run", model, "--memory", "1,5G"}, "is not a size"},
      {{"run", model, "--gpu-memory", "0"}, "is not a size"},
      {{"run", model, "--gpu-memory", "G"}, "is not a size"},
      {{"run", model, "--top-p", "2"}, "from 0 to 1"},
      {{"run", model, "-ctk", "q4_0"}, "not one of f16, q8_0"},
      {{"run", model, "--stop", ""}, "empty"},
      {{"run", model, "--raw", "-sys", "a"}, "--raw"},
      {{"bench", model, "-p", "0", "-n", "0"}, "nothing to time"},
      {{"bench", model, "-o", "xml"}, "not one of md, json"},
      {{"logits", model, "--tokens", "1,,2", "-o", "x"}, "is not a whole number"},
      {{"logits", model, "--tokens", "1"}, "--output"},
      {{"convert", model}, "OUT"},
      {{"convert", model, "x", "--type", "q1"}, "q4_k_m"},
      {{"rm"}, "NAME"},
  };
  for (const auto& [arguments, cause] : refusals) {
    EXPECT_THAT(quern(arguments), ends_with_one_line(2, cause)) << cause;
  }
  EXPECT_EQ(quern({}).status, 2);
}

TEST_F(Cli, WhatCannotBeDoneEndsWithStatusOne) {
  const std::string before = read_file(model, 1 << 24);
  const std::string npy = home / "out.npy";
  const Refusals refusals = {
      {{"run", home / "absent.gguf", "-p", "a"}, "absent.gguf"},
      {{"run", model}, "the prompt is empty"},
      {{"run", model, "-f", home / "absent.txt"}, "absent.txt"},
      {{"run", model, "-f", home.path()}, "directory"},
      {{"run", model, "-f", home.write("latin1", "a\ncaf\xE9")}, "line 2 of"},
      {{"run", model, "-f", home.write("utf16", std::string("a\0b\0", 4))}, "UTF-16"},
      {{"run", model, "-p", "a", "--device", "cuda:z80"}, "cuda:z80"},
      {{"run", model, "--raw", "-p", std::string(600, 'a')}, "602"},
      {{"run", model, "--raw", "-p", "abcdefgh", "-c", "7"}, " 7"},
      {{"template", model, "--request", home.write("bad.json", "{")}, "JSON"},
      {{"perplexity", model, "-p", "short"}, "512"},
      {{"logits", model, "--tokens", "1", "-o", model}, "names a model"},
      {{"logits", model, "--tokens", "1,287", "-o", npy}, "token 287"},
      {{"logits", model, "--tokens", "-1", "-o", npy}, "token -1"},
      {{"convert", model, model}, "source"},
      {{"rm", "nobody/nothing"}, "nobody/nothing"},
      {{"selftest", "--filter", "nonsense"}, "no case"},
  };
  for (const auto& [arguments, cause] : refusals) {
    EXPECT_THAT(quern(arguments), ends_with_one_line(1, cause)) << cause;
  }
  EXPECT_TRUE(read_file(model, 1 << 24) == before);
  EXPECT_FALSE(std::filesystem::exists(npy));
}

TEST_F(Cli, DamagedFilesAreRefusedQuicklyInLittleMemory) {
  const std::string good = read_file(model, 1 << 24);
  const auto with_count = [&](size_t offset, uint64_t count) {
    return std::string(good).replace(offset, 8, reinterpret_cast<const char*>(&count), 8);
  };
  const auto with_key = [&](const std::string& key, uint32_t value) {
    gguf::File file = TinyModel{}.file();
    file.metadata.set(key, value);
    return read_file(save("changed.gguf", file), 1 << 24);
  };
  constexpr std::string_view kTokens = "tokenizer.ggml.tokens";
  const std::vector<std::pair<std::string, std::string>> damaged = {
      {"", "empty"},
      {"<!DOCTYPE html><html>Not found</html>", "HTML"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS"},
      {good.substr(0, 100), "cut short"},
      {good.substr(0, good.size() - 100), "cut short"},
      {with_count(8, 1ULL << 60), "tensors"},
      {with_count(16, 1ULL << 60), "keys"},
      {with_count(24, 1ULL << 40), "bytes long"},
      {with_count(good.find(kTokens) + kTokens.size() + 8, 1ULL << 31), std::string(kTokens)},
      {with_key("llama.block_count", 1U << 30), "block_count"},
      {with_key("llama.attention.head_count", 0), "head_count"},
      {with_key("llama.embedding_length", 128), "token_embd"},
  };
  for (const auto& [bytes, cause] : damaged) {
    const std::string path = home.write("damaged.gguf", bytes);
    for (const Arguments& command : {Arguments{"run", path, "-p", "a"}, {"inspect", path}}) {
      const Outcome outcome = quern(command, {.memory = 2ULL << 30});
      EXPECT_THAT(outcome, ends_with_one_line(1, cause)) << cause;
      EXPECT_LT(outcome.seconds, 1) << cause;
    }
  }
}

TEST_F(Cli, OutputThatCannotBeWrittenIsAnError) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  close(ends[0]);
  EXPECT_THAT(quern({"inspect", model}, {.out = ends[1]}), ends_with_one_line(1, "Broken pipe"));
  close(ends[1]);

  const Descriptor full("/dev/full", O_WRONLY);
  const Outcome answer = quern({"run", model, "-p", "a", "--temp", "0"}, {.out = full.get()});
  EXPECT_EQ(answer.status, 1);
  EXPECT_THAT(answer.err, EndsWith("No space left on device\n"));

  for (const Arguments& command : {Arguments{"convert", model, home / "out/x.gguf"},
                                   {"logits", model, "--tokens", "1,2", "-o", home / "out/x"}}) {
    std::filesystem::create_directory(home / "out");
    const Outcome limited = quern(command, {.file_size = 1000});
    EXPECT_EQ(limited.status, 1);
    EXPECT_THAT(limited.err, EndsWith("File too large\n"));
    EXPECT_TRUE(std::filesystem::is_empty(home / "out"));
  }
}

TEST_F(Cli, RunningOutOfMemoryIsAnError) {
#ifdef QUERN_SANITIZED
  GTEST_SKIP() << "a sanitizer cannot run under a cap on memory";
#endif
  EXPECT_THAT(quern({"tokenize", model, "-f", "/dev/zero"}, {.memory = 200 << 20}),
              ends_with_one_line(1, "out of memory"));
  const Outcome cache =
      quern({"run", model, "-p", "a", "-c", "4000000", "-t", "1"}, {.memory = 1 << 30});
  EXPECT_EQ(cache.status, 1);
  EXPECT_THAT(cache.err, HasSubstr("memory"));
}

TEST_F(Cli, ARequestToStopEndsWithStatusOne) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    Process process(home, {"run", model}, {.in = ends[0]});
    // More than a pipe holds, so that the program is up and reading once this returns.
    const std::string text(1 << 20, 'a');
    close(ends[0]);
    ASSERT_EQ(write(ends[1], text.data(), text.size()), text.size());
    process.send(signal);
    EXPECT_THAT(process.wait(), ends_with_one_line(1, "interrupted"));
    close(ends[1]);
  }
}

}  // namespace
}  // namespace quern::cli
