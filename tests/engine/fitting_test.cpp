#include "engine/fitting.h"

#include <gmock/gmock.h>

#include "engine/chain.h"
#include "engine/devices.h"
#include "engine/failing_disk.h"
#include "engine/tokens.h"
#include "plan/stage.h"
#include "support/errors.h"
#include "support/notes.h"

namespace quern {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr uint64_t kGiB = uint64_t{1} << 30;

/// Eight layers, each with 1.5 GiB of weights and 256 MiB of cache for 65,536 tokens. None are
/// read.
models::Model large_model(int experts) {
  models::Model model = models::describe(
      TinyModel{.experts = experts, .layers = 8, .head_dim = 64, .context = 1 << 20}.file());
  for (Cache& cache : model.plan.caches) cache.heads = 16;
  for (Tensor& weight : model.plan.weights) {
    if (weight.name.find("ffn_") == std::string::npos ||
        weight.name.find("norm") != std::string::npos ||
        weight.name.find("inp") != std::string::npos) {
      continue;
    }
    weight.shape = {1 << 17, 1024 / weight.shape.groups, weight.shape.groups};
  }
  return model;
}

Site gpu_site(uint64_t gpu, uint64_t host = 100 * kGiB) {
  return {.host = {host}, .gpu = Site::Room{gpu}, .caches_experts = true, .step_tokens = 8};
}

Site cpu_site(uint64_t host) { return {.host = {host}, .caches_experts = true, .step_tokens = 8}; }

/// Such as "layers 0 to 7 on the GPU, cached".
std::vector<std::string> outline(const Fit& fit) {
  check_fit(fit);
  std::vector<std::string> parts;
  parts.reserve(fit.parts.size());
  for (const Part& part : fit.parts) {
    parts.push_back(name_of(fit, part) + (part.experts_outside > 0 ? ", cached" : ""));
  }
  return parts;
}

TEST(Fitting, GivesTheContextItsRoomFirstAndTheExpertsTheRest) {
  Notes notes;
  const auto fit = [&](uint64_t gpu) {
    notes.lines.clear();
    return fit_model(large_model(16), {.step_tokens = 8}, {{gpu_site(gpu)}}, notes.reporter);
  };
  EXPECT_THAT(outline(fit(16 * kGiB)), ElementsAre("layers 0 to 7 on the GPU"));
  const Fit spilled = fit(13 * kGiB);
  EXPECT_THAT(outline(spilled), ElementsAre("layers 0 to 7 on the GPU, cached"));
  EXPECT_EQ(spilled.sizing.context, 65536);
  EXPECT_EQ(spilled.parts[0].memory.cache, 2 * kGiB);
  EXPECT_EQ(spilled.parts[0].memory.total(), 13 * kGiB);
  EXPECT_THAT(notes.lines, Contains(HasSubstr("all weights would stay on the GPU")));

  const Fit cut = fit(3 * kGiB);
  EXPECT_THAT(outline(cut), ElementsAre("layers 0 to 7 on the GPU, cached"));
  EXPECT_EQ(cut.sizing.context, 32768);
  EXPECT_THAT(notes.lines, ElementsAre(HasSubstr("32768 of the model's 1048576 tokens, to fit")));
}

TEST(Fitting, SplitsLayersWhereExpertsCannotBeCached) {
  const auto parts = [](int experts, Site site) {
    return outline(fit_model(large_model(experts), {.context = 65536, .step_tokens = 8}, {{site}}));
  };
  EXPECT_THAT(parts(0, gpu_site(6 * kGiB)),
              ElementsAre("layers 0 to 4 on the CPU", "layers 5 to 7 on the GPU"));
  EXPECT_THAT(parts(16, gpu_site(6 * kGiB, 5 * kGiB)),
              ElementsAre("layers 0 to 4 on the CPU, cached", "layers 5 to 7 on the GPU"));
  Site plain = gpu_site(2 * kGiB);
  plain.caches_experts = false;
  EXPECT_THAT(parts(16, plain), ElementsAre("layers 0 to 6 on the CPU", "layer 7 on the GPU"));

  Site unified = gpu_site(6 * kGiB, 13 * kGiB);
  EXPECT_NO_THROW(parts(0, unified));
  unified.unified = true;
  EXPECT_THAT([&] { parts(0, unified); }, refuses("for layers 0 to 4 on the CPU"));
  EXPECT_THAT([&] { parts(0, gpu_site(kGiB)); }, refuses("for layer 7 on the GPU"));
  EXPECT_THAT([&] { parts(0, gpu_site(kGiB)); }, refuses("room for 1.0 GiB; use --device cpu"));
}

TEST(Fitting, CutsTheDefaultContextBeforeItReadsFromTheFile) {
  const auto fit = [](int experts, uint64_t bytes, int context = 0) {
    return fit_model(large_model(experts), {.context = context}, {{cpu_site(bytes)}});
  };
  const Fit cut = fit(16, 13 * kGiB);
  EXPECT_THAT(outline(cut), ElementsAre("layers 0 to 7 on the CPU"));
  EXPECT_LT(cut.sizing.context, 32768);
  EXPECT_THAT(outline(fit(16, 13 * kGiB, 65536)), ElementsAre("layers 0 to 7 on the CPU, cached"));
  EXPECT_EQ(fit(16, 6 * kGiB).sizing.context, 65536);
  EXPECT_THAT([&] { check_fit(fit(0, 6 * kGiB)); }, refuses("12.2 GiB of weights"));
  EXPECT_THAT([&] { check_fit(fit(0, 6 * kGiB)); },
              refuses("room for 6.0 GiB; use a smaller model"));
  EXPECT_THAT([&] { check_fit(fit(0, 13 * kGiB, 65536)); }, refuses("13.0 GiB; lower the context"));
}

TEST(Fitting, GivesRanksLayersByTheirMemory) {
  const auto parts = [](const std::vector<Site>& sites) {
    return outline(fit_model(large_model(0), {.context = 65536}, sites));
  };
  EXPECT_THAT(
      parts({cpu_site(4 * kGiB), gpu_site(8 * kGiB), cpu_site(4 * kGiB)}),
      ElementsAre("layers 0 to 1 on the CPU of rank 0", "layers 2 to 5 on the GPU of rank 1",
                  "layers 6 to 7 on the CPU of rank 2"));
  EXPECT_THAT(parts({cpu_site(2 * kGiB), cpu_site(900 * kGiB)}),
              ElementsAre("layer 0 on the CPU of rank 0", "layers 1 to 7 on the CPU of rank 1"));
  EXPECT_EQ(parts(std::vector(8, cpu_site(2 * kGiB))).size(), 8);
  EXPECT_THAT([&] { parts(std::vector(9, cpu_site(2 * kGiB))); },
              refuses("at most 8 ranks, not 9"));
}

TEST(Fitting, ASharedCacheDoesNotPushWeightsOut) {
  const auto fit = [](uint64_t gpu) {
    return fit_model(large_model(16), {.cache_tokens = 0, .step_tokens = 8}, {{gpu_site(gpu)}});
  };
  EXPECT_TRUE(fit(17 * kGiB).is_whole());
  EXPECT_GT(fit(17 * kGiB).sizing.cache_tokens(), 65536);
  EXPECT_LE(fit(8 * kGiB).parts[0].memory.cache, 2 * kGiB + 8 * kGiB / 16 + (4 << 20));
}

// A CPU stands in for the GPU.
TEST(Chain, GivesTheBitsOfOneDeviceAtEveryCut) {
  const models::Model model = models::describe(TinyModel{"gemma4", 4, Format::Q8_0, 5}.file());
  const auto device = open_device("cpu", 2);
  const Capacity capacity = {.tokens = 40};
  const std::vector<Token> tokens = some_tokens(capacity.tokens);
  const auto logits_of = [&](const std::vector<Part>& parts) {
    std::vector<float> logits(model.vocabulary());
    const auto program = compile_parts(model.plan, parts, 0, capacity, *device, 1, {});
    const std::array pages = {0};
    program->submit(
        {.tokens = tokens,
         .spans = {{{.tokens = capacity.tokens, .pages = pages, .window_pages = pages}}},
         .output_rows = std::array{capacity.tokens - 1},
         .outputs = {{{model.logits(), std::as_writable_bytes(std::span(logits))}}}});
    program->wait();
    EXPECT_EQ(program->timings().size(), model.plan.operations.size());
    return logits;
  };
  const Part::Cut end = {model.plan.operations.size()};
  const std::vector<float> whole = logits_of({{.end = end}});
  std::vector<int> cuts;
  for (int layer = 0; layer < model.layers; ++layer) {
    const Part::Cut cut = {model.layer_starts.at(layer)};
    if (!can_cut(model.plan, cut.operation)) continue;
    cuts.push_back(layer);
    EXPECT_EQ(logits_of({{.end = cut}, {.first = cut, .end = end}}), whole) << "at layer " << layer;
  }
  // The last layer reads the cache of layer 2.
  EXPECT_THAT(cuts, ElementsAre(0, 1, 2));
}

TEST(Chain, PassesOnTheFailuresOfItsFirstPart) {
  FailingDisk disk;
  const models::Model model = models::describe(disk.file);
  const Part::Cut cut = {model.layer_starts.at(1)};
  Part front = {.end = cut, .experts_outside = 1};
  front.memory.expert_cache = 1 << 20;
  const std::vector<Part> parts = {front, {.first = cut, .end = {model.plan.operations.size()}}};
  const auto device = open_device("cpu", 1);
  const auto program = compile_parts(model.plan, parts, 0, {}, *device, 1, {});
  disk.fail_one_in(1);
  std::array<std::string, 1> failures;
  const std::array pages = {0};
  program->submit(
      {.tokens = some_tokens(1), .spans = {{{.tokens = 1, .pages = pages}}}, .failures = failures});
  program->wait();
  EXPECT_THAT(failures, ElementsAre("a bad sector"));
}

}  // namespace
}  // namespace quern
