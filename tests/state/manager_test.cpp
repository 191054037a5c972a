#include "state/manager.h"

#include <gmock/gmock.h>

#include <array>
#include <map>
#include <random>
#include <set>

#include "plan/step.h"

namespace quern::state {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// Reserves and commits, and returns the copies that it takes.
std::vector<PageCopy> grow(Manager& manager, Slot slot, int tokens) {
  std::vector<PageCopy> copies;
  EXPECT_TRUE(manager.reserve(slot, tokens, copies));
  manager.commit(slot, tokens);
  return copies;
}

TEST(Manager, GivesTheLowestFreePageAndSlot) {
  Manager manager(8, 2);
  const Slot first = *manager.open();
  const Slot second = *manager.open();
  EXPECT_FALSE(manager.open());
  EXPECT_FALSE(manager.fork(first));
  grow(manager, first, kPageTokens + 1);
  grow(manager, second, kPageTokens);
  EXPECT_THAT(manager.pages(first), ElementsAre(0, 1));

  manager.release(first);
  grow(manager, second, 2 * kPageTokens + 1);
  EXPECT_THAT(manager.pages(second), ElementsAre(2, 0, 1, 3));
  EXPECT_EQ(manager.open(), first);
  EXPECT_EQ(manager.length(first), 0);
}

TEST(Manager, AReservationThatCannotBeMetChangesNothing) {
  Manager manager(2, 2);
  const Slot parent = *manager.open();
  grow(manager, parent, 10);
  const Slot child = *manager.fork(parent);
  std::vector<PageCopy> copies;
  EXPECT_FALSE(manager.reserve(child, kPageTokens, copies));  // a copy and a new page
  EXPECT_THAT(copies, IsEmpty());
  EXPECT_THAT(manager.pages(child), ElementsAre(0));
  EXPECT_EQ(manager.free_pages(), 1);
}

TEST(Manager, AForkCopiesOnlyThePartFilledPage) {
  Manager manager(8, 2);
  const Slot parent = *manager.open();
  grow(manager, parent, kPageTokens + 5);
  const Slot child = *manager.fork(parent);
  EXPECT_THAT(grow(manager, child, 1), ElementsAre(PageCopy{1, 2}));
  EXPECT_THAT(grow(manager, parent, 1), IsEmpty());
  EXPECT_THAT(manager.pages(parent), ElementsAre(0, 1));
  EXPECT_THAT(manager.pages(child), ElementsAre(0, 2));
}

TEST(Manager, EverySequenceReadsBackWhatItWroteWhateverTheOthersDo) {
  constexpr int kPages = 12;
  Manager manager(kPages, 4);
  std::vector<std::array<int, kPageTokens>> cache(kPages);
  std::map<Slot, std::vector<int>> written;
  std::mt19937 random(1);
  for (int turn = 0; turn < 5000; ++turn) {
    if (written.empty() || random() % 8 == 0) {
      if (const auto slot = manager.open()) written[*slot];
    }
    const auto chosen = std::next(written.begin(), random() % written.size());
    auto& [slot, values] = *chosen;
    const int tokens = 1 + random() % 100;
    std::vector<PageCopy> copies;
    if (const int action = random() % 8; action == 0) {
      manager.release(slot);
      written.erase(chosen);
    } else if (action == 1) {
      if (const auto child = manager.fork(slot)) written[*child] = values;
    } else if (action == 2) {
      manager.truncate(slot, tokens);
      values.resize(std::min<size_t>(values.size(), tokens));
    } else if (manager.reserve(slot, tokens, copies)) {
      for (const auto [from, to] : copies) cache[to] = cache[from];
      const int used = tokens / (1 + action % 2);
      for (size_t at = values.size(); at < values.size() + used; ++at) {
        cache[manager.pages(slot)[at / kPageTokens]][at % kPageTokens] = turn;
      }
      values.resize(values.size() + used, turn);
      manager.commit(slot, used);
    }

    std::set<int32_t> held;
    for (const auto& [each, expected] : written) {
      const auto pages = manager.pages(each);
      std::vector<int> found(manager.length(each));
      for (int at = 0; at < manager.length(each); ++at) {
        found[at] = cache[pages[at / kPageTokens]][at % kPageTokens];
      }
      ASSERT_EQ(found, expected) << "turn " << turn;
      held.insert(pages.begin(), pages.end());
    }
    ASSERT_EQ(held.size() + manager.free_pages(), kPages) << "turn " << turn;
  }
}

}  // namespace
}  // namespace quern::state
