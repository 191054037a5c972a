#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <deque>
#include <map>
#include <random>

#include "engine/tokens.h"
#include "models/model.h"
#include "support/errors.h"

namespace quern {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<Token>;

constexpr int kContext = 200;

/// A "model" whose next token depends on every token before it, and on all it is sampled with.
Token next_token(const Tokens& history, uint64_t key, const Tokens& recent) {
  for (const Token token : history + recent) key = mix(key, token);
  return key % TinyModel::kVocabulary;
}

/// What a request should answer, worked out with no steps and no pages.
Tokens answer_to(const Request& request) {
  Tokens tokens = request.prompt;
  Tokens answer;
  while (answer.size() < request.max_tokens && tokens.size() < kContext) {
    const size_t window = request.sampler.repeat_penalty == 1 ? 0 : request.sampler.penalty_window;
    const Tokens recent(tokens.end() - std::min(window, tokens.size()), tokens.end());
    answer.push_back(next_token(tokens, sampling_key(request.seed, 0, tokens.size()), recent));
    tokens.push_back(answer.back());
    if (std::ranges::count(request.end_tokens, answer.back()) > 0) break;
  }
  return answer;
}

/// Runs that model in place of a device, with the tokens themselves as its cache.
class Rig {
 public:
  explicit Rig(int step_tokens, int sequences = 1, bool reuses_answers = true)
      : capacity_{step_tokens, sequences, sequences, sequences * ceil_div(kContext, kPageTokens)},
        cache_(capacity_.pages),
        scheduler({capacity_, kContext, model_.vocabulary(), model_.logits(), reuses_answers}) {}

  std::span<const Event> advance() {
    while (const auto batch = scheduler.next()) submit(*batch);
    if (results_.empty()) return {};
    const Tokens sampled = results_.front();
    results_.pop_front();
    return scheduler.complete(sampled);
  }

  /// The answer of the only request that is running.
  std::pair<Tokens, Finish> finish() {
    Tokens answer;
    for (int step = 0; step < 2 * kContext; ++step) {
      for (const Event& event : advance()) {
        if (event.token != kNoToken) answer.push_back(event.token);
        if (event.finish) return {answer, *event.finish};
      }
    }
    fail("the request did not finish");
  }

 private:
  void submit(const Scheduler::Batch& batch) {
    const Step& step = batch.step;
    check_step(model_.plan, capacity_, step);
    for (const auto [from, to] : batch.copies) cache_[to] = cache_[from];
    steps.emplace_back();
    Tokens sampled;
    int row = 0;
    for (const Span& span : step.spans) {
      steps.back().push_back(span.tokens);
      Tokens history;
      for (int at = 0; at < span.first_position + span.tokens; ++at) {
        Token& cell = cache_[span.pages[at / kPageTokens]][at % kPageTokens];
        if (at >= span.first_position) {
          fed_unseen += step.tokens[row] < kNoToken;
          cell = resolve(step.tokens[row++], last_);
        }
        history.push_back(cell);
      }
      if (sampled.size() == step.sampling.size() || step.output_rows[sampled.size()] >= row)
        continue;
      const Sampling& sampling = step.sampling[sampled.size()];
      Tokens recent;
      for (const Token token : sampling.recent) recent.push_back(resolve(token, last_));
      sampled.push_back(next_token(history, sampling.key, recent));
    }
    results_.push_back(last_ = sampled);
  }

  models::Model model_ = models::describe(TinyModel{.layers = 1}.file());
  Capacity capacity_;
  std::vector<std::array<Token, kPageTokens>> cache_;
  Tokens last_;
  std::deque<Tokens> results_;

 public:
  Scheduler scheduler;
  std::vector<std::vector<int>> steps;  ///< the tokens of each span of each step
  int fed_unseen = 0;                   ///< tokens that were fed before the host saw them
};

using Steps = std::vector<std::vector<int>>;

TEST(Scheduler, ReadsAnAnswerAgainWhereItsCacheWouldHaveOtherBits) {
  for (const bool reuses_answers : {true, false}) {
    Rig rig(32, 2, reuses_answers);
    const Slot slot = rig.scheduler.open();
    const Tokens question = {5, 6, 7};
    rig.scheduler.start(slot, {.prompt = question, .max_tokens = 4});
    const Request next = {.prompt = question + rig.finish().first + question, .max_tokens = 4};
    for (const Slot each : {rig.scheduler.fork(slot), slot}) {
      EXPECT_EQ(rig.scheduler.start(each, next), reuses_answers ? 6 : 3);
      EXPECT_EQ(rig.finish().first, answer_to(next));
    }
  }
}

TEST(Scheduler, ReadsAPromptInChunksAndThenQueuesAhead) {
  Rig rig(8);
  const Request request = {.prompt = some_tokens(20), .max_tokens = 4};
  rig.scheduler.start(rig.scheduler.open(), request);
  EXPECT_TRUE(rig.advance().empty());
  EXPECT_EQ(rig.steps.size(), 1);  // so a cancellation waits for one chunk at most
  EXPECT_EQ(rig.finish(), std::pair(answer_to(request), Finish::TokenLimit));
  EXPECT_EQ(rig.steps, (Steps{{8}, {8}, {4}, {1}, {1}, {1}}));
  EXPECT_EQ(rig.fed_unseen, 2);
}

TEST(Scheduler, AnswersGoOnWhileAnOlderPromptIsRead) {
  Rig rig(8, 2);
  const Slot first = rig.scheduler.open();
  rig.scheduler.start(rig.scheduler.open(), {.prompt = some_tokens(3), .max_tokens = 3});
  rig.scheduler.start(first, {.prompt = some_tokens(21), .max_tokens = 1});
  for (int step = 0; step < 5; ++step) rig.advance();
  EXPECT_EQ(rig.steps, (Steps{{3, 5}, {1, 7}, {1, 7}, {2}}));
}

TEST(Scheduler, SaysWhyAnAnswerEnded) {
  Rig rig(64);
  const Slot slot = rig.scheduler.open();
  const auto outcome = [&](const Request& request) {
    rig.scheduler.start(slot, request);
    const auto [answer, finish] = rig.finish();
    return std::pair(static_cast<int>(answer.size()), finish);
  };
  const Tokens answer = answer_to({.prompt = {7}, .max_tokens = 3});
  EXPECT_EQ(outcome({.prompt = {7}, .end_tokens = {answer[2]}}), std::pair(3, Finish::EndToken));
  EXPECT_EQ(outcome({.prompt = {7}, .max_tokens = 0}), std::pair(0, Finish::TokenLimit));
  EXPECT_EQ(outcome({.prompt = some_tokens(kContext - 2)}), std::pair(2, Finish::ContextFull));
  EXPECT_EQ(outcome({.prompt = some_tokens(kContext)}), std::pair(0, Finish::ContextFull));
  EXPECT_EQ(outcome({.prompt = some_tokens(kContext - 2), .max_tokens = 2}),
            std::pair(2, Finish::TokenLimit));
}

TEST(Scheduler, FeedsForcedTokensOneAStep) {
  Rig rig(8);
  rig.scheduler.start(rig.scheduler.open(), {.prompt = {5, 6}, .max_tokens = 3, .forced = {8, 9}});
  const Tokens last = answer_to({.prompt = {5, 6, 8, 9}, .max_tokens = 1});
  EXPECT_THAT(rig.finish().first, ElementsAre(8, 9, last[0]));
  EXPECT_EQ(rig.steps, (Steps{{2}, {1}, {1}}));
}

TEST(Scheduler, RefusesABadRequestAndGoesOnWithTheOldOne) {
  Rig rig(8);
  const Slot slot = rig.scheduler.open();
  const Request good = {.prompt = {5}, .max_tokens = 3};
  rig.scheduler.start(slot, good);
  const std::vector<std::pair<Request, std::string>> cases = {
      {{}, "the prompt is empty"},
      {{.prompt = some_tokens(201)}, "has 201 tokens, but the context holds 200"},
      {{.prompt = {5, 287}}, "token 287 is outside the vocabulary of 287"},
      {{.prompt = {sampled_token(0)}}, "token -2 is outside"},
      {{.prompt = {5}, .forced = {-1}}, "token -1 is outside"},
      {{.prompt = {5}, .max_tokens = -3}, "the token limit is -3"},
      {{.prompt = {5}, .sampler = {{.temperature = -1}}}, "the temperature is -1"},
      {{.prompt = {5}, .sampler = {{.temperature = INFINITY}}}, "the temperature is inf"},
      {{.prompt = {5}, .sampler = {{.top_k = -2}}}, "top-k is -2"},
      {{.prompt = {5}, .sampler = {{.top_p = 1.5}}}, "top-p is 1.5"},
      {{.prompt = {5}, .sampler = {{.min_p = NAN}}}, "min-p is nan"},
      {{.prompt = {5}, .sampler = {{.repeat_penalty = 0}}}, "the repeat penalty is 0"},
      {{.prompt = {5}, .sampler = {{.presence_penalty = NAN}}}, "the presence penalty is nan"},
      {{.prompt = {5}, .sampler = {{}, 5000}}, "the last 5000 tokens"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { rig.scheduler.start(slot, test.first); }, refuses(test.second));
  }
  EXPECT_THAT([&] { rig.scheduler.open(); }, refuses("all 1 of the engine's sequences"));
  EXPECT_THAT([&] { rig.scheduler.fork(slot); }, refuses("while it runs"));
  EXPECT_EQ(rig.finish().first, answer_to(good));
}

struct Client {
  Tokens history;  ///< its last prompt, and what came of it
  std::optional<Tokens> expected;
};

/// Goes on from some of `history`, as a chat's next turn or an edit of its last one does.
Request next_turn(Tokens history, std::mt19937& random) {
  history.resize(std::min<size_t>(history.size(), random() % (kContext - 30)));
  return {.prompt = history + some_tokens(history.empty() + random() % 30, random()),
          .max_tokens = static_cast<int>(random() % 40),
          .sampler = {{.repeat_penalty = 1.0F + random() % 2}, 5},
          .seed = random(),
          .end_tokens = some_tokens(15)};
}

TEST(Scheduler, EachSequenceGetsItsSoloAnswerAmongForksCancelsAndReuse) {
  for (const int step_tokens : {1, 3, 50}) {
    Rig rig(step_tokens, 4);
    std::mt19937 random(step_tokens);
    std::map<Slot, Client> clients;
    int finished = 0;
    for (int turn = 0; turn < 6000; ++turn) {
      if (clients.size() < 2) clients[rig.scheduler.open()];
      const auto chosen = std::next(clients.begin(), random() % clients.size());
      auto& [slot, client] = *chosen;
      if (const int action = random() % 100; action == 0) {
        rig.scheduler.close(slot);
        clients.erase(chosen);
      } else if (action == 1) {
        rig.scheduler.stop(slot);
        client.expected.reset();
      } else if (action < 30 && !client.expected && clients.size() < 4) {
        clients[rig.scheduler.fork(slot)] = client;
      } else if (action == 2 || !client.expected) {
        const Request request = next_turn(client.history, random);
        client = {request.prompt, request.prompt + answer_to(request)};
        rig.scheduler.start(slot, request);
      }
      for (const Event& event : rig.advance()) {
        Client& owner = clients.at(event.slot);
        ASSERT_TRUE(owner.expected) << "an event after the end, in turn " << turn;
        if (event.token != kNoToken) owner.history.push_back(event.token);
        if (!event.finish) continue;
        ASSERT_EQ(owner.history, *std::exchange(owner.expected, {})) << "turn " << turn;
        ++finished;
      }
    }
    EXPECT_GT(finished, 100);
  }
}

}  // namespace
}  // namespace quern
