// Whole models through the engine, with its graphs and its steps queued ahead.
#include <gmock/gmock.h>

#include <cmath>
#include <list>
#include <random>

#include "cuda/on_gpu.h"
#include "engine/budgets.h"
#include "engine/busy_chats.h"
#include "engine/engine.h"
#include "engine/tokens.h"

namespace quern::cuda {
namespace {

using Logits = std::vector<std::vector<float>>;

// The generated tokens pass the point from which attention is split.
constexpr int kPrompt = 365;
constexpr int kGenerated = 40;

struct Case {
  TinyModel model;
  Format cache = Format::F16;
};

void PrintTo(const Case& setup, std::ostream* out) { *out << setup.model.architecture; }

const Case kCases[] = {
    {{"llama"}},
    {{"llama", 4, Format::Q8_0}},
    {{.architecture = "qwen2", .format = Format::Q5_1, .tied = true}, Format::Q8_0},
    {{"qwen3", 0, Format::Q6_K, 2, 512, 4, 2, 128, 1024}},
    {{"qwen3moe", 16, Format::Q4_K, 2, 512, 8, 1, 128, 256}},
    {{"granitemoe", 8, Format::F16}},
    {{"qwen35", 0, Format::Q8_0}},
    {{"qwen35moe", 8, Format::Q4_K, 2, 256, 4, 2, 128, 256}},
    {{.architecture = "gemma3", .format = Format::Q4_0, .window = 70}},
    {{.architecture = "gemma4", .experts = 4, .format = Format::Q8_0, .layers = 3, .window = 70}},
    {{.architecture = "gemma4", .layers = 4, .heads = 2, .key_heads = 1, .head_dim = 256}},
    {{"gpt-oss", 8, Format::Q5_0}},
    {{"deepseek2", 8, Format::Q8_0}},
    {{.architecture = "deepseek2", .format = Format::Q5_0, .heads = 2, .head_dim = 224}},
};

class Models : public OnGpu<Case> {
 protected:
  /// `lacking` is the share of the weights that the device has no room for.
  Engine load(const std::string& device, int step_tokens, int sequences = 1,
              double lacking = 0) const {
    const gguf::File file = given().model.file();
    const LoadOptions options = {.device = device,
                                 .context = 512,
                                 .key_format = given().cache,
                                 .value_format = given().cache,
                                 .sequences = sequences,
                                 .step_tokens = step_tokens,
                                 .all_logits = true};
    return {file, lacking > 0 ? short_of(lacking, file, options) : options};
  }

  static Logits logits_of(Engine&& engine, const std::function<void()>& before_step = [] {}) {
    return logits_of(engine, before_step);
  }

  static Logits logits_of(Engine& engine, const std::function<void()>& before_step) {
    Sequence sequence(engine);
    sequence.start({.prompt = some_tokens(kPrompt),
                    .max_tokens = kGenerated,
                    .forced = some_tokens(kGenerated, 1),
                    .logits_from = 0});
    Logits rows;
    while (rows.size() < kPrompt + kGenerated - 1) {
      before_step();
      for (const Event& event : engine.advance()) {
        if (event.sequence == sequence.id())
          rows.emplace_back(event.logits.begin(), event.logits.end());
      }
    }
    return rows;
  }

  std::string gpu() const { return "cuda:" + path(); }
};

/// The median of ‖ours − truth‖ / ‖truth‖ over some rows.
double error_of(const Logits& ours, const Logits& truth, int first, int count) {
  std::vector<double> errors;
  for (int row = first; row < first + count; ++row) {
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < truth[row].size(); ++i) {
      error += std::pow(ours[row][i] - truth[row][i], 2);
      size += std::pow(truth[row][i], 2);
    }
    errors.push_back(std::isfinite(error) ? std::sqrt(error / size) : 1);
  }
  std::ranges::sort(errors);
  return errors[count / 2];
}

TEST_P(Models, GiveTheReferencesLogits) {
  const Logits truth = logits_of(load("reference", 512));
  const Logits ours = logits_of(load(gpu(), 512));
  // A q8_0 cache is itself further from the reference than that; the CPU has the same one.
  const Logits on_cpu = logits_of(load("cpu", 512));
  for (const auto& [first, count] : {std::pair(0, kPrompt), {kPrompt, kGenerated - 1}}) {
    const double bound = given().cache == Format::Q8_0    ? error_of(on_cpu, truth, first, count)
                         : is_float(given().model.format) ? 2e-3
                                                          : 3e-3;
    EXPECT_LE(error_of(ours, truth, first, count), bound) << "from position " << first;
  }
}

void expect_same_bits(const Logits& found, const Logits& expected) {
  for (size_t row = 0; row < expected.size(); ++row) {
    ASSERT_TRUE(std::ranges::equal(std::as_bytes(std::span(found[row])),
                                   std::as_bytes(std::span(expected[row]))))
        << "position " << row;
  }
}

TEST_P(Models, GiveTheSameBitsAloneAndAmong31ThatComeAndGo) {
  const Logits alone = logits_of(load(gpu(), 512));
  expect_same_bits(logits_of(load(gpu(), 512)), alone);
  expect_same_bits(logits_of(load(gpu(), 7)), alone);

  Engine engine = load(gpu(), 100, 32);
  std::mt19937 random(1);
  std::list<Sequence> others;
  for (const size_t crowd : {31, 1, 5}) {
    others.clear();
    const auto churn = [&] {
      if (others.size() == crowd && random() % 3 == 0) others.pop_front();
      while (others.size() < crowd) {
        others.emplace_back(engine).start({.prompt = some_tokens(1 + random() % 20, random()),
                                           .sampler = engine.default_sampler()});
      }
    };
    expect_same_bits(logits_of(engine, churn), alone);
  }
}

INSTANTIATE_TEST_SUITE_P(, Models, testing::Combine(kPaths, testing::ValuesIn(kCases)));

using Chats = Models;

TEST_P(Chats, GiveTheSameBitsThroughHitsCancelsAndPreemption) {
  BusyChats(given().model.file(), gpu()).run();
}

const Case kChatCases[] = {
    {{"qwen35moe", 8, Format::Q4_K, 2, 256, 4, 2, 128, 256}},
    {{.architecture = "gemma4", .format = Format::Q8_0, .layers = 3, .window = 70}},
    {{"deepseek2", 8, Format::Q8_0}},
};

INSTANTIATE_TEST_SUITE_P(, Chats, testing::Combine(kPaths, testing::ValuesIn(kChatCases)));

class Spilled : public Models {
 protected:
  /// Beside the GPU's own arithmetic there is now the CPU's, which is the coarser.
  void expect_near_the_reference(const Logits& ours) const {
    const Logits truth = logits_of(load("reference", 512));
    const Logits on_cpu = logits_of(load("cpu", 512));
    for (const auto& [first, count] : {std::pair(0, kPrompt), {kPrompt, kGenerated - 1}}) {
      EXPECT_LE(error_of(ours, truth, first, count),
                std::max(1.1 * error_of(on_cpu, truth, first, count), 3e-3));
    }
  }
};

using CachedExperts = Spilled;

TEST_P(CachedExperts, GiveTheSameBitsWhereverTheyRun) {
  Engine engine = load(gpu(), 512, 1, 0.5);
  ASSERT_EQ(engine.fit().parts.size(), 1);
  const Logits cold = logits_of(engine, [] {});
  expect_near_the_reference(cold);
  const ExpertTraffic traffic = engine.traffic();
  EXPECT_GT(traffic.hits, 0);
  EXPECT_GT(traffic.on_host, 0);
  EXPECT_GT(traffic.bytes_moved, 0);
  expect_same_bits(logits_of(engine, [] {}), cold);
  expect_same_bits(logits_of(load(gpu(), 7, 1, 0.1)), cold);
  expect_same_bits(logits_of(load(gpu(), 100, 1, 0.3)), cold);
}

TEST_P(CachedExperts, GiveTheSameBitsInBusyChats) {
  const gguf::File file = given().model.file();
  BusyChats(
      file, gpu(), [&](const LoadOptions& options) { return short_of(0.5, file, options); },
      [&](const LoadOptions& options) { return short_of(0.2, file, options); })
      .run();
}

const Case kCachedCases[] = {
    {{"qwen3moe", 32, Format::Q4_K, 3, 256, 4, 1, 64, 256}},
    {{"gpt-oss", 32, Format::Q5_0, 3, 256, 4, 2, 64, 256}},
    {{"gemma4", 32, Format::Q8_0, 3, 256, 4, 2, 64, 256}},
};

INSTANTIATE_TEST_SUITE_P(, CachedExperts,
                         testing::Combine(testing::Values("mma"), testing::ValuesIn(kCachedCases)));

using SplitLayers = Spilled;

TEST_P(SplitLayers, GiveTheSameBitsAloneAndInCompany) {
  Engine engine = load(gpu(), 100, 2, 0.6);
  ASSERT_EQ(engine.fit().parts.size(), 2);
  EXPECT_GT(engine.fit().parts[0].end.layer, 0);
  const Logits alone = logits_of(engine, [] {});
  expect_near_the_reference(alone);
  Sequence neighbour(engine);
  neighbour.start({.prompt = some_tokens(30, 2), .sampler = engine.default_sampler()});
  expect_same_bits(logits_of(engine, [] {}), alone);
}

const Case kSplitCases[] = {
    {{"llama", 0, Format::Q8_0, 6, 256, 4, 2, 64, 1024}},
    {{"qwen35", 0, Format::Q4_K, 6, 256, 4, 2, 128, 1024}},
    {{"gemma4", 0, Format::Q8_0, 6, 256, 4, 2, 64, 1024}},
};

INSTANTIATE_TEST_SUITE_P(, SplitLayers,
                         testing::Combine(testing::Values("mma"), testing::ValuesIn(kSplitCases)));

}  // namespace
}  // namespace quern::cuda
