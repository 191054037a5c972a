#include "engine/service.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>

#include "engine/outcome.h"
#include "engine/tokens.h"
#include "support/errors.h"

namespace quern {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

Service load(LoadOptions options = {}) {
  options.sequences = 4;
  options.threads = 1;
  return {TinyModel{"qwen3moe", 4, Format::Q8_0}.file(), options};
}

TEST(Service, FourLongAnswersInASmallCacheAllEndWithTheirOwnBits) {
  const auto job = [](int seed) {
    return Job{{.prompt = some_tokens(70) + some_tokens(30, seed + 1),
                .max_tokens = 400,
                .sampler = {{.temperature = 1}},
                .seed = 1,
                .logits_from = 495,
                .cache_scope = ""},
               std::nullopt,
               true};
  };
  Service service = load({.cache_tokens = 1024});
  std::vector<Ticket> tickets;
  tickets.reserve(4);
  for (int seed = 0; seed < 4; ++seed) tickets.push_back(service.submit(job(seed)));
  Service other = load();
  for (int seed = 0; seed < 4; ++seed) {
    const News crowded = outcome(std::move(tickets[seed]));
    const News alone = outcome(other.submit(job(seed)));
    ASSERT_EQ(crowded.finish, Finish::TokenLimit);
    EXPECT_EQ(tokens_of(crowded), tokens_of(alone));
    EXPECT_EQ(crowded.predictions.back().logits.size(), TinyModel::kVocabulary);
    EXPECT_EQ(crowded.predictions.back().logits, alone.predictions.back().logits);
    EXPECT_EQ(alone.cached_tokens, seed == 0 ? 0 : 70);
  }
  EXPECT_GT(service.statistics().preemptions, 0);
  EXPECT_EQ(service.statistics().sampled_tokens, 1600);
  EXPECT_EQ(other.statistics().cached_tokens, 210);
}

TEST(Service, TakesMoreJobsThanSequencesFromManyThreadsWhileSomeLeave) {
  Service service = load();
  const Job job = {{.prompt = some_tokens(20), .max_tokens = 20, .cache_scope = ""}};
  const std::vector<Token> expected = tokens_of(outcome(service.submit(job)));
  std::vector<std::future<News>> callers(12);
  for (auto& caller : callers) {
    caller = std::async(std::launch::async, [&] {
      service.submit({{.prompt = some_tokens(30)}}).take(1ms);
      return outcome(service.submit(job));
    });
  }
  for (auto& caller : callers) EXPECT_EQ(tokens_of(caller.get()), expected);
}

TEST(Service, GivesLogProbabilitiesOfThePromptAndTheAnswerBeforeAnyBias) {
  Service service = load();
  const News news = outcome(service.submit(
      {{.prompt = some_tokens(9), .max_tokens = 2, .logits_from = 0, .biases = {{7, 100}}},
       3,
       true}));
  const std::vector<Token> text = some_tokens(9) + std::vector{7, 7};
  EXPECT_EQ(tokens_of(news), std::vector(text.begin() + 1, text.end()));
  for (const Prediction& each : news.predictions) {
    EXPECT_EQ(each.sampled, each.position >= 8);
    double sum = 0;
    for (const float logit : each.logits) sum += std::exp(logit);
    EXPECT_NEAR(each.logprobs.chosen, each.logits[each.token] - std::log(sum), 1e-5);
    std::vector<float> sorted = each.logits;
    std::ranges::sort(sorted, std::greater());
    ASSERT_EQ(each.logprobs.top.size(), 3);
    EXPECT_EQ(each.logits[each.logprobs.top[2].token], sorted[2]);
    EXPECT_NEAR(each.logprobs.top[0].logprob, sorted[0] - std::log(sum), 1e-5);
  }
  EXPECT_THAT([&] { service.submit({{.prompt = {5}}, 101}); }, refuses("from 0 to 100"));
  EXPECT_THAT([&] { service.submit({{.prompt = some_tokens(513)}}); }, refuses("513 tokens"));
}

template <typename Exception>
struct Throwing final : text::Constraint {
  std::span<const uint32_t> mask() override { return {}; }
  void accept(Token /*token*/) override { throw Exception("it broke"); }
};

TEST(Service, AConstraintsErrorFailsItsJobAloneAndAnyOtherFailsAll) {
  Service service = load();
  const Job plain = {{.prompt = {5}, .max_tokens = 50}};
  Ticket beside = service.submit(plain);
  const auto failing = [&]<typename Exception>(const Exception& /*kind*/) {
    return outcome(
        service.submit({{.prompt = {5}, .constraint = std::make_shared<Throwing<Exception>>()}}));
  };
  EXPECT_EQ(failing(Error("")).error, "it broke");
  EXPECT_EQ(outcome(std::move(beside)).finish, Finish::TokenLimit);
  EXPECT_FALSE(service.failure());

  EXPECT_EQ(failing(std::logic_error("")).finish, Finish::Failed);
  EXPECT_EQ(service.failure(), "it broke");
  EXPECT_THAT(outcome(service.submit(plain)).error, HasSubstr("it broke"));
}

TEST(Service, TellsOfNewsOnceUntilTakenAndEndsTicketsThatOutliveIt) {
  std::atomic<int> told = 0;
  std::optional<Ticket> left;
  {
    Service service = load();
    const Ticket unread =
        service.submit({.request = {.prompt = {5}, .max_tokens = 5}, .on_news = [&] { ++told; }});
    outcome(service.submit({{.prompt = {6}, .max_tokens = 10}}));
    EXPECT_EQ(told, 1);
    left = service.submit({{.prompt = some_tokens(400)}});
  }
  EXPECT_TRUE(left->take().finish);
}

}  // namespace
}  // namespace quern
