#include <gmock/gmock.h>

#include "backends/cpu/cpu.h"
#include "engine/devices.h"
#include "engine/engine.h"
#include "engine/inspect.h"
#include "support/errors.h"
#include "support/notes.h"
#include "support/tiny_model.h"

namespace quern {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr uint64_t kPlenty = uint64_t{1} << 40;
/// Of the tiny model in f16: two layers, two heads of 32, keys and values.
constexpr int kCacheBytesPerToken = 2 * 2 * 32 * 2 * 2;

models::Model trained_for(int context) {
  return models::describe(TinyModel{.context = context}.file());
}

/// The weights must fit in seven eighths of `memory`.
Sizing sizes_within(const models::Model& model, const LoadOptions& options, uint64_t memory,
                    const Reporter& reporter = {}) {
  const uint64_t room = memory / 8 * 7;
  const auto strain = [&](const Sizing& sizing) {
    return sizing.memory.total() <= room ? Strain::None : Strain::Impossible;
  };
  return choose_sizes(model, options, {32, room, strain}, reporter);
}

TEST(Devices, OpenByTheirOwnNamesAndNeverFallBack) {
  const std::vector<std::string> names = device_names();
  for (const std::string& name : names) EXPECT_EQ(open_device(name, 1)->name(), name);
  EXPECT_EQ(open_device("auto", 1)->name(), names.front());
  EXPECT_EQ(open_device("CPU", 1)->name(), "cpu:" + cpu::available_tiers().front());
  for (const char* name :
       {"cuda:z80", "opencl", "metal", "cpu:z80", "cpu:", "reference:avx2", ""}) {
    EXPECT_THAT([&] { open_device(name); }, refuses(quote(name) + " is not available"));
  }
  EXPECT_THAT([] { open_device("auto", -1); }, refuses("-1 threads"));
}

TEST(Sizing, SaysWhenTheContextIsNotTheModelsOwn) {
  struct Case {
    int trained;
    LoadOptions options;
    uint64_t memory;
    int context;
    std::string note;
  };
  const std::vector<Case> cases = {
      {4096, {}, kPlenty, 4096, ""},
      {4096, {.context = 100}, kPlenty, 100, ""},
      {4096, {.context = 5000}, kPlenty, 5000, "beyond the 4096 that the model was trained for"},
      {131072, {}, kPlenty, 65536, "65536 of the model's 131072 tokens; -c"},
      {131072, {.context = 100000}, kPlenty, 100000, ""},
      {131072, {.longest = 100000}, kPlenty, 100000, ""},
      {131072, {.context = 500, .longest = 7}, kPlenty, 7, ""},
      {131072, {}, 1 << 20, 2048, "to fit in memory"},
  };
  for (const Case& test : cases) {
    Notes notes;
    const Sizing sizing =
        sizes_within(trained_for(test.trained), test.options, test.memory, notes.reporter);
    EXPECT_EQ(sizing.context, test.context);
    EXPECT_EQ(sizing.memory.cache, round_up(test.context, kPageTokens) * kCacheBytesPerToken);
    if (test.note.empty()) {
      EXPECT_THAT(notes.lines, IsEmpty());
    } else {
      EXPECT_THAT(notes.lines, ElementsAre(HasSubstr(test.note)));
    }
  }
}

TEST(Sizing, TheDefaultContextIsTheLongestThatFits) {
  constexpr uint64_t kMemory = 16 << 20;
  const models::Model model = trained_for(65536);
  const Sizing fitted = sizes_within(model, {}, kMemory);
  EXPECT_LE(fitted.memory.total(), kMemory / 8 * 7);
  EXPECT_GT(fitted.memory.total() + kPageTokens * kCacheBytesPerToken, kMemory / 8 * 7);
}

TEST(Sizing, ASharedCacheHoldsAContextAndByDefaultHalfOfWhatIsSpare) {
  const auto sizes = [](int trained, LoadOptions options, uint64_t memory) {
    options.sequences = 64;
    options.cache_tokens = options.cache_tokens.value_or(0);
    const Sizing sizing = sizes_within(trained_for(trained), options, memory);
    EXPECT_LE(sizing.memory.total(), memory / 8 * 7);
    return std::pair<int, int>(sizing.context, sizing.cache_tokens());
  };
  EXPECT_EQ(sizes(512, {}, kPlenty), std::pair(512, 64 * 512));
  EXPECT_EQ(sizes(32768, {}, kPlenty), std::pair(32768, 131072));
  EXPECT_EQ(sizes(131072, {.context = 131072}, kPlenty), std::pair(131072, 262144));
  EXPECT_EQ(sizes(4096, {.cache_tokens = 1024}, kPlenty), std::pair(1024, 1024));
  EXPECT_NEAR(sizes(4096, {}, 64 << 20).second, 28.0 * (1 << 20) / kCacheBytesPerToken, 2000);
  const auto [context, cache] = sizes(65536, {}, 16 << 20);
  EXPECT_EQ(context, cache);
}

/// The tiny model with a slot of 1 MiB, or with a window on one or both of its layers.
models::Model with_state(int window, int windowed_layers = 1) {
  models::Model model = trained_for(65536);
  if (window == 0) model.plan.states.push_back({1 << 18});
  for (int layer = 0; layer < windowed_layers; ++layer) model.plan.caches[layer].window = window;
  return model;
}

TEST(Sizing, AWindowTakesNoMoreForALongerContext) {
  const LoadOptions options = {.snapshots = 0, .step_tokens = 256};
  const Sizing half = sizes_within(with_state(128), options, kPlenty);
  EXPECT_EQ(half.memory.cache, 65536 * kCacheBytesPerToken / 2);
  EXPECT_EQ(half.memory.state, (128 + 256 + 2 * kPageTokens) * kCacheBytesPerToken / 2);

  const Sizing all = sizes_within(with_state(128, 2), options, 4 << 20);
  EXPECT_EQ(std::tuple(all.context, all.memory.cache, all.memory.state),
            std::tuple(65536, 0, 2 * half.memory.state));

  // One that is wider than the context is an ordinary cache.
  const Sizing wide = sizes_within(with_state(kNoLimit, 2), {.cache_tokens = 0}, 16 << 20);
  EXPECT_EQ(wide.capacity.window_pages, wide.capacity.pages);
  EXPECT_LE(wide.memory.total(), 14 << 20);
}

TEST(Sizing, SequencesAndSnapshotsFollowTheMemory) {
  Notes notes;
  const auto counts = [&](LoadOptions options, int megabytes) {
    options.context = 1024;
    const Sizing sizing =
        sizes_within(with_state(0), options, uint64_t{1} * megabytes << 20, notes.reporter);
    EXPECT_EQ(sizing.memory.state, uint64_t{1} * (sizing.capacity.spans + sizing.snapshots) << 20);
    check_fit({sizing, {{.memory = sizing.memory, .room = {uint64_t{1} * megabytes << 20}}}});
    return std::pair(sizing.capacity.spans, sizing.snapshots);
  };
  EXPECT_EQ(counts({}, 1000), std::pair(1, 4));
  EXPECT_EQ(counts({}, 5), std::pair(1, 2));
  EXPECT_EQ(counts({.cache_tokens = 0}, 1000), std::pair(64, 32));
  EXPECT_EQ(counts({.sequences = 2, .cache_tokens = 0}, 1000), std::pair(2, 32));
  EXPECT_EQ(counts({.snapshots = 200, .cache_tokens = 0}, 1000), std::pair(64, 200));
  EXPECT_THAT(notes.lines, IsEmpty());
  // Of the 56 MiB that may be used, 4 are needed, and half of the rest is taken.
  EXPECT_EQ(counts({.cache_tokens = 2048}, 64), std::pair(18, 9));
  EXPECT_THAT(notes.lines, ElementsAre(HasSubstr("cut from 64 to 18")));
  EXPECT_THAT([&] { counts({.sequences = 64, .cache_tokens = 0}, 64); },
              refuses("65.0 MiB of state"));
  EXPECT_THAT([&] { counts({.sequences = 64, .cache_tokens = 0}, 64); },
              refuses("fewer sequences"));
}

TEST(Engine, RefusesOptionsThatCannotBeMet) {
  const gguf::File file = TinyModel{.head_dim = 16}.file();
  const std::vector<std::pair<LoadOptions, std::string>> cases = {
      {{.context = -1}, "a context of -1 tokens"},
      {{.context = kNoLimit}, "the limit is 16777216"},
      {{.context = kMaxContext, .sequences = kMaxSequences}, "4.0 TiB of cache"},
      {{.key_format = Format::Q8_0}, "multiple of 32"},
      {{.value_format = Format::Q4_0}, "cannot be kept in q4_0"},
      {{.context = 500, .cache_tokens = 100}, "500 tokens does not fit in a cache of 100"},
      {{.cache_tokens = -1}, "a cache of -1 tokens"},
      {{.sequences = 0}, "0 sequences"},
      {{.snapshots = -1}, "-1 snapshots"},
      {{.longest = 513}, "513 tokens, but the context holds 512"},
      {{.step_tokens = -1}, "-1 tokens"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { const Engine engine(file, test.first); }, refuses(test.second));
  }
}

TEST(Sampler, TakesWhatTheFileRecommendsAndDefaultsForTheRest) {
  gguf::Metadata metadata;
  metadata.set("general.sampling.temp", 0.6F);
  metadata.set("general.sampling.top_k", -1);
  metadata.set("general.sampling.penalty_repeat", 1.05F);
  metadata.set("general.sampling.mirostat", 2);
  Notes notes;
  const Sampler sampler = default_sampler(metadata, notes.reporter);
  EXPECT_EQ(std::tuple(sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p,
                       sampler.repeat_penalty, sampler.penalty_window),
            std::tuple(0.6F, 0, 0.95F, 0.05F, 1.05F, 64));
  EXPECT_THAT(notes.lines, ElementsAre(HasSubstr("general.sampling.mirostat")));

  metadata.set("general.sampling.top_p", 7.0F);
  EXPECT_THAT([&] { default_sampler(metadata); }, refuses("general.sampling keys, top-p is 7"));
}

TEST(Inspect, ReadsNoWeights) {
  gguf::File file = TinyModel{.format = Format::Q8_0, .layers = 1, .tied = true}.file();
  for (auto& [name, tensor] : file.tensors) tensor.source = memory_source({});
  const Facts facts = inspect(file, {.context = 128});
  const int matrices = 64 * (287 + 128 + 64 + 64 + 128 + 3 * 96);
  EXPECT_EQ(facts.parameters, matrices + 3 * 64);
  ASSERT_EQ(facts.formats.size(), 2);
  EXPECT_EQ(facts.formats[0].bytes, matrices / 32 * 34);
  EXPECT_EQ(facts.formats[1].tensors, 3);
  ASSERT_TRUE(facts.model);
  EXPECT_EQ(facts.model->memory.weights, facts.bytes);
  EXPECT_EQ(facts.model->memory.cache, 128 * kCacheBytesPerToken / 2);
  EXPECT_EQ(facts.model->plan.at(1), "%1 = norm(%0, blk.0.attn_norm.weight f32)");
}

TEST(Inspect, CountsStateAndNamesTheKernelOfATensorThatIsReadInSlices) {
  const Facts facts = inspect(TinyModel{"qwen35"}.file(), {.device = "cpu"});
  ASSERT_TRUE(facts.model);
  EXPECT_EQ(facts.model->memory.cache, 512 * kCacheBytesPerToken / 2 + 4 * kPageTokens * 256);
  // Four matrices of 32 by 32 and three rows of 256, for a sequence and four snapshots.
  EXPECT_EQ(facts.model->memory.state, 5 * sizeof(float) * (4 * 32 * 32 + 3 * 256));
  EXPECT_TRUE(facts.model->kernels.contains("blk.1.attn_q.weight"));
  EXPECT_FALSE(facts.model->kernels.contains("blk.0.ssm_conv1d.weight"));
}

TEST(Inspect, ShowsAnUnknownArchitectureButRefusesAnInconsistentFile) {
  Notes notes;
  EXPECT_FALSE(inspect(TinyModel{"mamba"}.file(), {}, notes.reporter).model);
  EXPECT_THAT(notes.lines, ElementsAre(HasSubstr("\"mamba\" is not supported")));
  gguf::File file = TinyModel{}.file();
  file.tensors.erase("output_norm.weight");
  EXPECT_THAT([&] { inspect(file, {}); }, refuses("output_norm.weight is missing"));
}

}  // namespace
}  // namespace quern
