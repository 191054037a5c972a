// Few generated tokens take fused kernels. They must give the bits of the separate ones, which the
// conformance cases hold to the reference.
#include <gmock/gmock.h>

#include <limits>
#include <numeric>

#include "conformance/random.h"
#include "conformance/trial.h"
#include "cuda/on_gpu.h"
#include "plan/builder.h"

namespace quern::cuda {
namespace {

using conformance::Outcome;
using conformance::Random;
using conformance::Runner;
using Values = conformance::Matrix;

constexpr int kTokens = 40;

/// Runs the rows of `x` as generated tokens `few` at a time, and again as one span.
void expect_same_bits_in_steps(Runner& runner, const Values& x, int position, int few) {
  const auto run = [&](int first, int count) {
    std::vector<int> rows(count);
    std::iota(rows.begin(), rows.end(), first);
    const Outcome outcome =
        runner.run({.runs = {{count, position + first, {3, 0, 6, 1, 5, 2, 4}, true}},
                    .inputs = {x.select(rows)}});
    return std::pair(rows, outcome);
  };
  std::vector<std::pair<std::vector<int>, Outcome>> steps;
  for (int first = 0; first < x.rows; first += few) steps.push_back(run(first, few));
  const Outcome whole = run(0, x.rows).second;
  for (const auto& [rows, step] : steps) {
    for (size_t i = 0; i < whole.outputs.size(); ++i) {
      EXPECT_NO_THROW(conformance::expect_same_bits(step.outputs[i], whole.outputs[i].select(rows),
                                                    "output " + std::to_string(i)));
    }
  }
}

using Fused = OnGpu<int>;

TEST_P(Fused, ExpertsChooseAndMixAsTheSeparateKernelsDo) {
  Random random("fused experts");
  PlanBuilder plan;
  const ValueId x = plan.input(256);
  const auto add = [&](int experts, int hidden, const RouteOptions& options) {
    const ValueId normed = plan.norm(x, random.vector(256, 1, 2), 1e-6F);
    const GatedTensors weights = {random.weights(Format::Q4_K, {256, hidden, experts}),
                                  random.weights(Format::Q4_K, {256, hidden, experts}),
                                  random.weights(Format::Q8_0, {hidden, 256, experts})};
    const Routing routing =
        plan.route(normed, random.weights(Format::F32, {256, experts}), options);
    plan.output(plan.experts(normed, routing, weights, {x, 0.5F}));
    plan.output(routing.ids);
    plan.output(routing.weights);
  };
  add(5, 1056, {.slots = 1, .renormalize = false});
  add(8, 768, {.slots = 3});
  add(128, 32, {.slots = 8});
  add(240, 32, {6, Route::Scoring::Sigmoid, random.vector(240, -0.6F, 0.1F), 6, 2, true, 2.5F});
  add(257, 32, {.slots = 4});
  add(12, 32, {.slots = 9});

  const auto backend = make_backend(path());
  Runner runner(*backend, std::move(plan).finish(), {.tokens = kTokens, .pages = 7});
  expect_same_bits_in_steps(runner, random.uniform(kTokens, 256), 0, given());
}

// Q4_K and Q6_K have kernels for each role, and for some widths.
TEST_P(Fused, TheShortKernelsGiveTheBitsOfTheGeneralOnes) {
  struct Layer {
    int width;
    int experts;
    int hidden;
    RouteOptions routing;
  };
  Random random("short kernels");
  const auto backend = make_backend(path());
  for (const auto& [width, experts, hidden, options] :
       {Layer{512, 128, 768, {.slots = 8}},
        {256, 60, 1536, {.slots = 7, .renormalize = false, .bias = random.vector(60, -1, 1)}},
        {4096, 5, 256, {.slots = 2, .scale = 2.5F}},
        {4352, 3, 256, {.slots = 1}}}) {
    SCOPED_TRACE(width);
    PlanBuilder plan;
    const ValueId x = plan.input(width);
    const ValueId normed = plan.norm(x, random.vector(width, 1, 2), 1e-6F);
    for (const auto& [first, second] :
         {std::pair(Format::Q4_K, Format::Q6_K), {Format::Q6_K, Format::Q4_K}}) {
      plan.output(plan.linear(x, random.weights(first, {width, 40})));
      plan.output(plan.linear(normed, random.weights(first, {width, 40})));
      const GatedTensors weights = {random.weights(first, {width, hidden, experts}),
                                    random.weights(first, {width, hidden, experts}),
                                    random.weights(second, {hidden, width, experts})};
      const Routing routing =
          plan.route(normed, random.weights(Format::F32, {width, experts}), options);
      plan.output(plan.experts(normed, routing, weights, {x, 0.5F}));
      plan.output(routing.ids);
      plan.output(routing.weights);
    }
    Values rows = random.uniform(kTokens, width);
    std::ranges::fill(rows[1], 0);  // all experts tie
    rows[2][7] = std::numeric_limits<float>::quiet_NaN();
    Runner runner(*backend, std::move(plan).finish(), {.tokens = kTokens, .pages = 7});
    expect_same_bits_in_steps(runner, rows, 0, given());
  }
}

TEST_P(Fused, ExpertsChooseAheadOfASharedOne) {
  Random random("shared experts");
  PlanBuilder plan;
  ValueId x = plan.input(256);
  const auto gated = [&](int experts) {
    const auto bias = [&](int rows) { return random.tensor(random.uniform(experts, rows)); };
    return GatedTensors{random.weights(Format::Q4_K, {256, 64, experts}),
                        random.weights(Format::Q4_K, {256, 64, experts}),
                        random.weights(Format::Q8_0, {64, 256, experts}),
                        Activation::ClampedSilu,
                        {random.vector(experts, 1, 2), bias(64)},
                        {random.vector(experts, 1, 2), bias(64)},
                        {random.vector(experts, 1, 2), bias(256)}};
  };
  for (const int experts : {256, 9, 300}) {
    const ValueId normed = plan.norm(x, random.vector(256, 1, 2), 1e-6F);
    x = plan.ffn(normed, gated(1), {x}, random.vector(256, -0.1F, 0.1F));
    const Routing routing = plan.route(normed, random.weights(Format::F32, {256, experts}),
                                       {.slots = 8, .bias = random.vector(experts, -1, 1)});
    x = plan.output(plan.experts(normed, routing, gated(experts), {x}));
  }
  const auto backend = make_backend(path());
  Runner runner(*backend, std::move(plan).finish(), {.tokens = kTokens, .pages = 7});
  expect_same_bits_in_steps(runner, random.uniform(kTokens, 256), 0, given());
}

TEST_P(Fused, ADeltaNetGivesTheSameBitsForASpanAndForItsSteps) {
  constexpr int kChannels = (2 * 2 + 6) * 128;
  Random random("fused net");
  PlanBuilder plan;
  const ValueId x = plan.input(256);
  std::vector<Projection> matrices;
  for (const int rows : {kChannels, 6, 6, 6 * 128}) {
    matrices.push_back({random.weights(Format::Q4_K, {256, rows})});
  }
  const std::vector<ValueId> in = plan.linears(x, matrices);
  ValueId y = plan.conv(in[0], random.weights(Format::F32, {4, kChannels}));
  y = plan.delta_scan(
      y, in[1], in[2],
      {{2, 6, 128, 128}, random.vector(6, -0.1F, 0), random.vector(6, -1, 1), 1e-6F});
  y = plan.norm(y, random.vector(128, 1, 2), 1e-6F);
  plan.output(plan.pointwise(Pointwise::Function::TimesSilu, y, in[3]));

  const auto backend = make_backend(path());
  Runner runner(*backend, std::move(plan).finish(), {.tokens = kTokens, .pages = 7});
  expect_same_bits_in_steps(runner, random.uniform(kTokens, 256), 0, given());
}

// The tokens pass the point from which attention is split.
TEST_P(Fused, ASpanOfGeneratedTokensGivesTheBitsOfItsSteps) {
  constexpr int kPrompt = 365;
  constexpr int kDim = 96;
  Random random("fused attention");
  PlanBuilder plan;
  const ValueId x = plan.input(256);
  const auto project = [&](int heads) {
    return plan.linear(x, random.weights(Format::Q4_K, {256, heads * kDim}));
  };
  const CacheId cache = plan.cache({2, kDim, kDim});
  const RopeOptions rope = {
      {.frequencies = std::vector(32, 0.3)}, random.vector(kDim, 1, 2), random.vector(kDim, 1, 2)};
  const std::array heads = {project(20), project(2), project(2)};
  const ValueId gate = project(20);
  const ValueId attended =
      plan.attention(plan.rope_store(heads[0], heads[1], heads[2], cache, rope), cache);
  plan.output(plan.pointwise(Pointwise::Function::TimesSigmoid, attended, gate));
  const Plan finished = std::move(plan).finish();

  const auto backend = make_backend(path());
  for (const Format keys : {Format::F16, Format::Q8_0}) {
    Runner runner(*backend, finished, {.tokens = kPrompt, .pages = 7, .key_format = keys});
    runner.run(
        {.runs = {{kPrompt, 0, {3, 0, 6, 1, 5, 2}}}, .inputs = {random.uniform(kPrompt, 256)}});
    expect_same_bits_in_steps(runner, random.uniform(kTokens, 256), kPrompt, given());
  }
}

INSTANTIATE_TEST_SUITE_P(, Fused, testing::Combine(testing::Values("mma"), testing::Values(1, 2)));

using Tall = OnGpu<int>;

// Many tokens take `wgmma` for these, and one takes `mma`. Nine chunks make two uneven splits.
TEST_P(Tall, MatricesGiveManyGeneratedTokensTheBitsOfOne) {
  constexpr int kWidth = 2304;
  constexpr int kRows = 23'010;
  Random random("tall matrices");
  PlanBuilder plan;
  const ValueId x = plan.input(kWidth);
  const ValueId normed = plan.norm(x, random.vector(kWidth, 1, 2), 1e-6F);
  for (const FormatInfo& info : kFormats) {
    plan.output(plan.linear(x, random.weights(info.format, {kWidth, kRows})));
  }
  for (const Format up : {Format::Q4_K, Format::Q8_0}) {
    plan.output(plan.ffn(
        normed,
        {random.weights(Format::Q4_K, {kWidth, 23'040}), random.weights(up, {kWidth, 23'040}),
         random.weights(Format::Q4_K, {23'040, kWidth})},
        {x}));
  }
  Values rows = random.uniform(kTokens, kWidth);
  const Values hard = random.hard(kWidth);
  std::ranges::copy(hard.elements, rows.elements.begin());
  const auto backend = make_backend(path());
  Runner runner(*backend, std::move(plan).finish(), {.tokens = kTokens, .pages = 7});
  expect_same_bits_in_steps(runner, rows, 0, given());
}

INSTANTIATE_TEST_SUITE_P(, Tall, testing::Combine(testing::Values("wgmma"), testing::Values(1)));

}  // namespace
}  // namespace quern::cuda
