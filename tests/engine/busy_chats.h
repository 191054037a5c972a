// The promise of the same answer, under all that the cache can do to a request. For any device.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <list>
#include <random>

#include "engine/engine.h"
#include "engine/tokens.h"

namespace quern {

/// Six chats with one system prompt take turns in a cache that is too small for them, and are
/// cancelled and retried. Every row of logits must have the bits that it has alone and uncached.
/// The model has `TinyModel`'s vocabulary, and a context of 512 or more.
class BusyChats {
 public:
  using Change = std::function<LoadOptions(LoadOptions)>;

  BusyChats(const gguf::File& file, const std::string& device, const Change& busy = std::identity(),
            const Change& solo = std::identity())
      : solo_(file, solo({.device = device, .threads = 1, .context = 512, .snapshots = 0})),
        busy_(file, busy({.device = device,
                          .threads = 1,
                          .context = 512,
                          .sequences = 4,
                          .snapshots = 5,
                          .cache_tokens = 512,
                          .step_tokens = 48})) {}

  const Engine& engine() const { return busy_; }

  /// Requests may fail with this cause, and are then asked again. Some must.
  void expect_failures(std::string cause) { cause_ = std::move(cause); }

  void run() {
    for (int i = 0; i < 6; ++i) ask(chats_.emplace_back(Sequence(busy_), some_tokens(kSystem)));
    while (!chats_.empty() && !testing::Test::HasFailure()) {
      if (random_() % 40 == 0) cancel(*std::next(chats_.begin(), random_() % chats_.size()));
      for (const Event& event : busy_.advance()) take(event);
      chats_.remove_if([](const Chat& chat) { return chat.turns == kTurns; });
    }
    EXPECT_GT(cancels_, 0);
    EXPECT_EQ(failures_ > 0, !cause_.empty());
    EXPECT_GT(system_hits_, 0);
    EXPECT_GT(history_hits_, 0);
    EXPECT_GT(busy_.load().preemptions, 0);
  }

 private:
  static constexpr int kSystem = 100;
  static constexpr int kTurns = 3;

  struct Row {
    Token token;
    std::vector<uint32_t> bits;
    bool operator==(const Row&) const = default;
  };
  struct Chat {
    Chat(Sequence opened, std::vector<Token> system)
        : sequence(std::move(opened)), history(std::move(system)) {}

    Sequence sequence;
    std::vector<Token> history;
    Request request;
    std::vector<Row> expected;
    size_t taken = 0;
    int turns = 0;
  };

  static Row row_of(const Event& event) {
    Row row = {event.token};
    for (const float logit : event.logits) row.bits.push_back(std::bit_cast<uint32_t>(logit));
    return row;
  }

  std::vector<Row> alone(const Request& request) {
    Sequence sequence(solo_);
    sequence.start(request);
    for (std::vector<Row> rows;;) {
      for (const Event& event : solo_.advance()) {
        rows.push_back(row_of(event));
        if (event.finish) return rows;
      }
    }
  }

  void ask(Chat& chat) {
    chat.history = chat.history + some_tokens(5 + random_() % 25, random_());
    const int length = static_cast<int>(chat.history.size());
    chat.request = {.prompt = chat.history + std::vector<Token>{3, 3},
                    .max_tokens = 100,
                    .sampler = {{.temperature = 1}},
                    .seed = random_(),
                    .end_tokens = some_tokens(2, random_()),
                    .logits_from = length + 1,
                    .boundaries = {kSystem, length}};
    chat.expected = alone(chat.request);
    chat.request.cache_scope = "";
    chat.taken = 0;
    chat.sequence.start(chat.request);
  }

  void cancel(Chat& chat) {
    ++cancels_;
    retry(chat);
  }

  static void retry(Chat& chat) {
    chat.taken = 0;
    chat.sequence.stop(0);
    chat.sequence.start(chat.request);
  }

  void take(const Event& event) {
    Chat& chat = *std::ranges::find(chats_, event.sequence,
                                    [](const Chat& each) { return each.sequence.id(); });
    if (event.finish == Finish::Failed) {
      ASSERT_EQ(event.error, cause_);
      ++failures_;
      return retry(chat);
    }
    const int reused = chat.sequence.transcript().reused.value_or(0);
    ASSERT_TRUE(row_of(event) == chat.expected.at(chat.taken++))
        << "position " << event.position << ", after " << reused << " from the cache";
    if (!event.finish) return;
    system_hits_ += reused >= kSystem;
    history_hits_ += chat.turns > 0 && reused > kSystem;

    // Some templates keep the turn as it was generated, and some rewrite it.
    if (random_() % 2 == 0) chat.history = chat.request.prompt;
    for (const Row& row : chat.expected) chat.history.push_back(row.token);
    chat.sequence.stop(0);
    if (++chat.turns < kTurns) ask(chat);
  }

  Engine solo_;
  Engine busy_;
  std::list<Chat> chats_;
  std::mt19937 random_{1};
  std::string cause_;
  int failures_ = 0;
  int cancels_ = 0;
  int system_hits_ = 0;
  int history_hits_ = 0;
};

}  // namespace quern
