#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "engine/rig.h"
#include "support/errors.h"

namespace quern {
namespace {

using testing::ElementsAre;

TEST(Scheduler, ReadsAnAnswerAgainWhereItsCacheWouldHaveOtherBits) {
  for (const bool reuses_answers : {true, false}) {
    Rig rig(32, 2, {.reuses_answers = reuses_answers});
    const SequenceId id = rig.scheduler.open();
    const Tokens question = {5, 6, 7};
    rig.scheduler.start(id, {.prompt = question, .max_tokens = 4});
    const Request next = {.prompt = question + rig.finish().first + question, .max_tokens = 4};
    for (const SequenceId each : {rig.scheduler.fork(id), id}) {
      EXPECT_EQ(rig.scheduler.start(each, next), reuses_answers ? 6 : 3);
      EXPECT_EQ(rig.finish().first, answer_to(next, reuses_answers));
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
  const SequenceId first = rig.scheduler.open();
  rig.scheduler.start(rig.scheduler.open(), {.prompt = some_tokens(3), .max_tokens = 3});
  rig.scheduler.start(first, {.prompt = some_tokens(21), .max_tokens = 1});
  for (int step = 0; step < 5; ++step) rig.advance();
  EXPECT_EQ(rig.steps, (Steps{{3, 5}, {1, 7}, {1, 7}, {2}}));
}

TEST(Scheduler, AShortPromptDoesNotWaitForALongOne) {
  Rig rig(8, 2);
  rig.scheduler.start(rig.scheduler.open(), {.prompt = some_tokens(21), .max_tokens = 1});
  rig.scheduler.start(rig.scheduler.open(), {.prompt = some_tokens(3), .max_tokens = 1});
  for (int step = 0; step < 3; ++step) rig.advance();
  EXPECT_EQ(rig.steps, (Steps{{3, 5}, {8}, {8}}));
}

TEST(Scheduler, AWindowNeedsNoMorePagesThanItAndAStepCover) {
  Rig rig(8, 1, {.retention = {.window = 40}, .window_pages = 2});
  const Request request = {.prompt = some_tokens(140)};
  rig.scheduler.start(rig.scheduler.open(), request);
  EXPECT_EQ(rig.finish(), std::pair(answer_to(request), Finish::ContextFull));
  EXPECT_EQ(rig.scheduler.load().preemptions, 0);
}

TEST(Scheduler, SaysWhyAnAnswerEnded) {
  Rig rig(64);
  const SequenceId id = rig.scheduler.open();
  const auto outcome = [&](const Request& request) {
    rig.scheduler.start(id, request);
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
  const SequenceId id = rig.scheduler.open();
  const Request good = {.prompt = {5}, .max_tokens = 3};
  rig.scheduler.start(id, good);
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
      {{.prompt = {5}, .biases = {{287, 1}}}, "token 287 has a bias, but is outside"},
      {{.prompt = {5}, .biases = {{3, 1}, {3, 2}}}, "token 3 is given twice"},
      {{.prompt = {5}, .biases = {{3, NAN}}}, "token 3 is not a finite number"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { rig.scheduler.start(id, test.first); }, refuses(test.second));
  }
  EXPECT_THAT([&] { rig.scheduler.open(); }, refuses("all 1 of the engine's sequences"));
  EXPECT_THAT([&] { rig.scheduler.fork(id); }, refuses("while it runs"));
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
  for (const auto& [step_tokens, kind] :
       {std::pair(1, 0), {3, 0}, {50, 0}, {9, 1}, {50, 2}, {30, 3}}) {
    Rig rig(step_tokens, 4, {.retention = kRetentions[kind]});
    std::mt19937 random(step_tokens);
    std::map<SequenceId, Client> clients;
    int finished = 0;
    for (int turn = 0; turn < 6000; ++turn) {
      if (clients.size() < 2) clients[rig.scheduler.open()];
      const auto chosen = std::next(clients.begin(), random() % clients.size());
      auto& [id, client] = *chosen;
      if (const int action = random() % 100; action == 0) {
        rig.scheduler.close(id);
        clients.erase(chosen);
      } else if (action == 1) {
        rig.scheduler.stop(id);
        client.expected.reset();
      } else if (action < 30 && !client.expected && clients.size() < 4) {
        clients[rig.scheduler.fork(id)] = client;
      } else if (action == 2 || !client.expected) {
        const Request request = next_turn(client.history, random);
        client = {request.prompt, request.prompt + answer_to(request)};
        rig.scheduler.start(id, request);
      }
      for (const Event& event : rig.advance()) {
        Client& owner = clients.at(event.sequence);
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

TEST(Scheduler, SpreadsWorkOverMicroBatchesAndNamesNoUnseenToken) {
  Rig rig(40, 5, {.micro_batches = 3});
  std::vector<Request> requests;
  std::map<SequenceId, Tokens> answers;
  for (int i = 0; i < 5; ++i) {
    requests.push_back({.prompt = some_tokens(i == 0 ? 90 : 2, i), .max_tokens = 30});
    rig.scheduler.start(rig.scheduler.open(), requests.back());
  }
  for (int finished = 0; finished < 5;) {
    for (const Event& event : rig.advance()) {
      answers[event.sequence].push_back(event.token);
      finished += event.finish.has_value();
    }
    // All five are answering, and one of the three steps has just been completed.
    if (rig.steps.size() >= 20 && rig.steps.size() < 60) {
      EXPECT_EQ(rig.scheduler.in_flight(), 2);
    }
  }
  for (size_t i = 0; const auto& [id, answer] : answers)
    EXPECT_EQ(answer, answer_to(requests[i++]));
  EXPECT_EQ(rig.fed_unseen, 0);
  EXPECT_THAT(Steps(rig.steps.begin() + 30, rig.steps.begin() + 33),
              testing::UnorderedElementsAre(Tokens{1, 1}, Tokens{1, 1}, Tokens{1}));
}

}  // namespace
}  // namespace quern
