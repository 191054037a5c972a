#include <gmock/gmock.h>

#include <cmath>

#include "engine/bench.h"
#include "engine/scoring.h"
#include "engine/tokens.h"
#include "plan/builder.h"
#include "support/errors.h"
#include "support/notes.h"

namespace quern {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::vector<float>> all_rows(const gguf::File& file, const std::vector<Token>& tokens,
                                         int chunk = 0) {
  Engine engine(file, logits_options({}, tokens.size(), chunk));
  EXPECT_EQ(engine.sizing().capacity.tokens, chunk > 0 ? chunk : tokens.size());
  LogitReader reader(engine, tokens);
  std::vector<std::vector<float>> rows;
  for (auto row = reader.next(); !row.empty(); row = reader.next()) {
    rows.emplace_back(row.begin(), row.end());
  }
  return rows;
}

TEST(Logits, ComeRowByRowWithOrWithoutATokenizer) {
  gguf::File file = TinyModel{}.file();
  const auto rows = all_rows(file, some_tokens(11));
  EXPECT_EQ(rows.size(), 11);
  file.metadata.set("tokenizer.ggml.model", std::string("none"));
  file.metadata.erase("tokenizer.ggml.tokens");
  EXPECT_EQ(all_rows(file, some_tokens(11), 4), rows);
}

TEST(Logits, OfALongTextAreHeldInBoundedMemory) {
  const Sizing sizing = choose_sizes(models::describe(TinyModel{.context = 1 << 20}.file()),
                                     logits_options({}, 1 << 20),
                                     {.strain = [](const Sizing&) { return Strain::None; }});
  EXPECT_LE(sizeof(float) * sizing.capacity.outputs * TinyModel::kVocabulary, 128 << 20);
}

std::vector<double> softmax(const std::vector<float>& logits) {
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  std::vector<double> result(logits.begin(), logits.end());
  for (double& value : result) value = std::exp(value) / sum;
  return result;
}

TEST(Perplexity, ScoresTheSecondHalfOfEachWindow) {
  const gguf::File file = TinyModel{.format = Format::Q4_0}.file();
  const gguf::File exact = TinyModel{}.file();
  const std::vector<Token> tokens = some_tokens(2 * 32 + 5);
  double loss = 0;
  double divergence = 0;
  double agreed = 0;
  for (const int start : {0, 32}) {
    std::vector<Token> window(&tokens[start], &tokens[start + 32]);
    window[0] = 1;
    const auto ours = all_rows(file, window);
    const auto theirs = all_rows(exact, window);
    for (int at = 16; at < 31; ++at) {
      const std::vector<double> q = softmax(ours[at]);
      const std::vector<double> p = softmax(theirs[at]);
      loss -= std::log(q[window[at + 1]]);
      for (size_t i = 0; i < p.size(); ++i) divergence += p[i] * std::log(p[i] / q[i]);
      agreed += std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin();
    }
  }

  Engine engine(file, perplexity_options({.context = 32}));
  Engine baseline(exact, perplexity_options({.context = 32, .step_tokens = 5}));
  Notes notes;
  const Perplexity result = measure_perplexity(engine, &baseline, tokens, 1, notes.reporter);
  EXPECT_EQ(result.scored_tokens, 30);
  EXPECT_NEAR(std::log(result.perplexity.mean), loss / 30, 1e-6);
  EXPECT_NEAR(result.baseline->kl_divergence.mean, divergence / 30, 1e-6);
  EXPECT_DOUBLE_EQ(result.baseline->top1_agreement, agreed / 30);
  EXPECT_EQ(result.baseline->perplexity.mean,
            measure_perplexity(baseline, nullptr, tokens, 1).perplexity.mean);
  EXPECT_THAT(notes.lines, ElementsAre(HasSubstr("the last 5 tokens")));
  EXPECT_THAT([&] { measure_perplexity(engine, nullptr, some_tokens(31), 1); },
              refuses("31 tokens, fewer than one window of 32"));
}

TEST(Work, CountsWhatAStepMustReadAndMultiply) {
  constexpr double kQkv = 64 * (128 + 64 + 64);
  constexpr double kAfterAttention = 128 * 64 + 64 * 8 + 64 * 287;  // output, router and head
  constexpr double kExpert = 3 * 64 * 96;
  const Plan plan = models::describe(TinyModel{.experts = 8, .layers = 1}.file()).plan;

  const Work decode = step_work(plan, {}, {.first_position = 9});
  EXPECT_DOUBLE_EQ(decode.macs, kQkv + 10 * 256 + kAfterAttention + 4 * kExpert);
  EXPECT_DOUBLE_EQ(decode.bytes, 4 * (kQkv + kAfterAttention + 4 * kExpert) + 10 * 256);

  // Two rows go on after attention, and are expected to reach six of the eight experts.
  const Work prompts = step_work(plan, {}, {.sequences = 2, .tokens = 3});
  EXPECT_DOUBLE_EQ(prompts.macs, 2 * (3 * kQkv + 6 * 256 + kAfterAttention + 4 * kExpert));
  EXPECT_DOUBLE_EQ(prompts.bytes, 4 * (kQkv + kAfterAttention + 6 * kExpert) + 6 * 256);
}

TEST(Work, CountsSlotsAndLatentCaches) {
  const auto zeros = [](const char* name, Shape shape) {
    return float_tensor(name, shape, std::vector<float>(shape.weights()));
  };
  PlanBuilder builder;
  const ValueId mixed = builder.conv(builder.input(2 * 8 + 2 * 16), zeros("conv", {4, 48}));
  builder.delta_scan(mixed, builder.input(2), builder.input(2),
                     {{1, 2, 8, 16}, zeros("rate", {2}), zeros("bias", {2}), 1e-6F});
  const CacheId cache = builder.cache({.heads = 1, .key_dim = 40, .value_dim = 32, .latent = true});
  const ValueId queries = builder.head_linear(builder.input(2 * 24), zeros("up", {16, 32, 2}), 8);
  builder.attention(builder.rope_store(queries, builder.input(8), builder.input(32), cache, {}),
                    cache);
  const Plan plan = std::move(builder).finish();

  const auto work = [&](int operation) {
    const Work found = operation_work(plan, {}, {3, 1, 9}, plan.operations[operation]);
    return std::pair<int, int>(found.macs, found.bytes);
  };
  EXPECT_EQ(work(0), std::pair(3 * 48 * 4, 4 * (48 * 4 + 3 * 2 * 48 * 3)));
  EXPECT_EQ(work(1), std::pair(3 * 3 * 2 * 8 * 16, 4 * 3 * 2 * 2 * 8 * 16));
  EXPECT_EQ(work(2), std::pair(3 * 2 * 32 * 16, 4 * 2 * 32 * 16));
  EXPECT_EQ(work(4), std::pair(3 * 10 * 2 * (40 + 32), 3 * 10 * 40 * 2));
}

TEST(Bench, RunsEachKindOfTestInTheContextThatItNeeds) {
  const std::vector<BenchTest> tests = {
      {.prompt = 30}, {.generated = 5}, {.generated = 4, .depth = 70, .parallel = 3}};
  Engine engine(TinyModel{.experts = 4}.file(), bench_options({}, tests));
  EXPECT_EQ(engine.context(), 75);
  for (const BenchTest& test : tests) {
    const BenchResult result = run_bench(engine, test, 2);
    const double tokens = (test.prompt + test.generated) * test.parallel;
    ASSERT_EQ(result.seconds.size(), 2);
    EXPECT_DOUBLE_EQ(result.mean, (tokens / result.seconds[0] + tokens / result.seconds[1]) / 2);
  }
  EXPECT_THAT([&] { bench_options({.context = 64}, tests); }, refuses("needs 74 tokens"));
  EXPECT_THAT([&] { bench_options({}, {}); }, refuses("nothing to measure"));
  EXPECT_THAT([&] { run_bench(engine, {.prompt = kNoLimit, .depth = kNoLimit}, 1); },
              refuses("4294967295 tokens"));
}

TEST(Bench, DoesNotReadItsDepthAgainWhereStateCannotBeCutBack) {
  const std::vector<BenchTest> tests = {{.prompt = 80, .depth = 200, .parallel = 2}};
  for (const char* architecture : {"qwen35", "gemma3"}) {
    Engine engine(TinyModel{architecture}.file(),
                  bench_options({.device = "cpu", .step_tokens = 1000}, tests));
    const Work expected = step_work(engine.model().plan, engine.sizing().capacity, {2, 80, 200});
    Work last_step;
    for (const ProfileEntry& entry : run_bench(engine, tests[0], 2).profile)
      last_step += entry.work;
    EXPECT_DOUBLE_EQ(last_step.macs, expected.macs) << architecture;
  }
}

TEST(Bench, IsMeasuredAgainstTheTighterLimit) {
  const BenchResult result = {.test = {.generated = 10}, .mean = 5, .work = {100, 300}};
  const auto share = [&](Rates rates) {
    const LimitShare limit = *share_of_limit(result, rates);
    return std::pair(limit.share, limit.memory_bound);
  };
  EXPECT_EQ(share({100, 3000}), std::pair(0.5, true));
  EXPECT_EQ(share({1000, 600}), std::pair(0.25, false));
  EXPECT_FALSE(share_of_limit(result, {}));
}

}  // namespace
}  // namespace quern
