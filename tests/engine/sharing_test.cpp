// Requests that share one cache: prefixes, admission and preemption.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "engine/rig.h"

namespace quern {
namespace {

TEST(Sharing, APrefixIsReusedToTheTokenAndWithinItsScopeAlone) {
  Rig rig(50, 1, {.pages = 40});
  const Tokens text = some_tokens(150);
  EXPECT_EQ(reused_by(rig, asking(text)), 0);
  EXPECT_EQ(reused_by(rig, asking(text)), 149);
  EXPECT_EQ(reused_by(rig, asking(some_tokens(70) + Tokens{0, 0})), 70);
  EXPECT_EQ(reused_by(rig, asking(text + answer_to(asking(text)) + Tokens{0})), 154);
  EXPECT_EQ(reused_by(rig, asking(text, "another")), 0);
  EXPECT_EQ(reused_by(rig, asking(text, std::nullopt)), 0);
  EXPECT_EQ(reused_by(rig, asking(text, std::nullopt)), 0);
}

TEST(Sharing, WithTwoArithmeticsOnlyPromptsAreReused) {
  Rig rig(50, 1, {.reuses_answers = false, .pages = 40});
  const Request first = asking(some_tokens(62));
  reused_by(rig, first, false);
  EXPECT_EQ(reused_by(rig, asking(first.prompt + answer_to(first, false) + Tokens{0}), false), 62);
}

TEST(Sharing, WhatACancelledRequestHadReadStaysCached) {
  Rig rig(50);
  const SequenceId id = rig.scheduler.open();
  rig.scheduler.start(id, asking(some_tokens(150)));
  rig.advance();
  rig.advance();
  rig.scheduler.close(id);
  EXPECT_EQ(rig.scheduler.load().pages_in_use, 0);
  EXPECT_EQ(reused_by(rig, asking(some_tokens(150))), 100);
}

TEST(Sharing, TheStalestTextIsForgottenFirstAndFromItsEnd) {
  Rig rig(200, 1, {.pages = 6});
  const auto text = [](Token first, int more) { return asking(Tokens{first} + some_tokens(more)); };
  reused_by(rig, text(0, 110));
  reused_by(rig, text(1, 110));
  EXPECT_EQ(reused_by(rig, text(0, 110)), 110);
  reused_by(rig, text(2, 150));
  EXPECT_EQ(reused_by(rig, text(1, 110)), 64);
}

TEST(Sharing, RequestsThatComeTogetherReadTheirCommonStartOnce) {
  for (const state::Retention retention : kRetentions) {
    // Several choices of one prompt, and then prompts that part where no boundary says so.
    for (const int own : {0, 70}) {
      Rig rig(50, 4, {.retention = retention, .snapshots = 4});
      for (int choice = 0; choice < 4; ++choice) {
        rig.scheduler.start(rig.scheduler.open(),
                            {.prompt = some_tokens(130 - own / 2) + some_tokens(own, choice + 1),
                             .max_tokens = 1,
                             .choice = choice,
                             .cache_scope = ""});
      }
      for (int finished = 0; finished < 4;) finished += static_cast<int>(rig.advance().size());
      EXPECT_EQ(rig.tokens_read(), own == 0 ? 130 + 3 : 95 + 4 * 70);
    }
  }
}

TEST(Sharing, NoStepIsQueuedAheadOfAMask) {
  Rig rig(8, 2);
  rig.scheduler.start(rig.scheduler.open(), {.prompt = {5}, .max_tokens = 4});
  rig.scheduler.start(rig.scheduler.open(),
                      {.prompt = {6}, .max_tokens = 4, .constraint = std::make_shared<Wanderer>()});
  for (int step = 0; step < 4; ++step) rig.advance();
  EXPECT_EQ(rig.steps, Steps(4, {1, 1}));
}

/// A new text, or a turn after some of an old one.
Request some_request(const std::vector<Tokens>& texts, std::mt19937& random) {
  Tokens prompt = texts[random() % texts.size()];
  prompt.resize(std::min<size_t>(prompt.size(), random() % (kContext - 10)));
  return {.prompt = prompt + some_tokens(prompt.empty() + random() % 10, random()),
          .max_tokens = static_cast<int>(random() % 150),
          .sampler = {{.repeat_penalty = 1.0F + random() % 2}, 5},
          .seed = random(),
          .end_tokens = some_tokens(1),
          .choice = static_cast<int>(random() % 2),
          .cache_scope = random() % 8 == 0 ? "another" : "",
          .boundaries = {30, static_cast<int>(random() % kContext)}};
}

/// One span in so many fails, unless that is 0.
void run_crowd(int step_tokens, const RigOptions& options, int spans_to_a_failure = 0) {
  constexpr int kSequences = 6;
  struct Client {
    Tokens text;
    Tokens expected;
  };
  Rig rig(step_tokens, kSequences, options);
  std::mt19937 random(step_tokens);
  std::vector<Tokens> texts(4, some_tokens(100));
  std::map<SequenceId, Client> clients;
  int finished = 0;
  int reused = 0;
  int failed = 0;
  if (spans_to_a_failure > 0) rig.fails = [&] { return random() % spans_to_a_failure == 0; };
  for (int turn = 0; turn < 4000 || !clients.empty(); ++turn) {
    ASSERT_LT(turn, 8000) << "some request never ends";
    if (turn < 4000 && clients.size() < kSequences && random() % 4 == 0) {
      Request request = some_request(texts, random);
      const bool constrained = random() % 12 == 0;
      if (constrained) request.constraint = std::make_shared<Wanderer>();
      const SequenceId id = rig.scheduler.open();
      clients[id] = {request.prompt, request.prompt + answer_to(request, options.reuses_answers)};
      if (constrained) request.constraint = std::make_shared<Wanderer>();
      rig.scheduler.start(id, request);
    } else if (!clients.empty() && random() % 100 == 0) {
      const auto leaving = std::next(clients.begin(), random() % clients.size());
      rig.scheduler.close(leaving->first);
      clients.erase(leaving);
    }
    for (const Event& event : rig.advance()) {
      Client& client = clients.at(event.sequence);
      if (event.token != kNoToken) client.text.push_back(event.token);
      if (!event.finish) continue;
      if (event.error == "a bad sector") {
        ++failed;
        client.expected.resize(client.text.size());
      }
      ASSERT_EQ(client.text, client.expected) << "turn " << turn;
      texts[random() % texts.size()] = client.text;
      reused += rig.scheduler.transcript(event.sequence).reused > 0;
      rig.scheduler.close(event.sequence);
      clients.erase(event.sequence);
      ++finished;
    }
  }
  EXPECT_GT(finished - failed, 20);
  EXPECT_EQ(failed > 0, spans_to_a_failure > 0);
  EXPECT_GT(reused, 5);
  EXPECT_GT(rig.scheduler.load().preemptions, 0);
  EXPECT_EQ(rig.scheduler.load().pages_in_use, 0);
}

TEST(Sharing, EachOfACrowdGetsItsSoloAnswerFromAnOverfullCache) {
  for (const state::Retention retention : kRetentions) {
    for (const bool reuses_answers : {true, false}) {
      for (const auto& [step_tokens, pages, window_pages] :
           {std::tuple(4, 5, 9), {50, 5, 5}, {7, 9, 4}, {200, 8, 5}}) {
        SCOPED_TRACE(fmt::format("{} {} {} {}", retention.window, retention.recurrent,
                                 reuses_answers, step_tokens));
        run_crowd(step_tokens, {reuses_answers, pages, retention, 2, window_pages});
      }
    }
  }
}

TEST(Sharing, AFailedSpanSpoilsNoOtherAnswer) {
  for (const state::Retention retention : kRetentions) {
    for (const int micro_batches : {0, 3}) {
      SCOPED_TRACE(fmt::format("{} {} {}", retention.window, retention.recurrent, micro_batches));
      run_crowd(50, {micro_batches == 0, 8, retention, 2, 9, micro_batches}, 150);
    }
  }
}

}  // namespace
}  // namespace quern
