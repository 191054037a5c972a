#include "state/manager.h"

#include <algorithm>
#include <cassert>

#include "plan/step.h"

namespace quern::state {

Manager::Manager(int pages, int slots) : sequences_(slots), users_(pages) {
  for (int32_t page = 0; page < pages; ++page) free_.push(page);
}

std::optional<Slot> Manager::open() {
  const auto closed = std::ranges::find(sequences_, false, &Sequence::open);
  if (closed == sequences_.end()) return std::nullopt;
  closed->open = true;
  return static_cast<Slot>(closed - sequences_.begin());
}

std::optional<Slot> Manager::fork(Slot parent) {
  const std::optional<Slot> child = open();
  if (!child) return std::nullopt;
  at(*child) = at(parent);
  for (const int32_t page : pages(*child)) ++users_[page];
  truncate(*child, length(parent));  // what is only reserved stays the parent's
  return child;
}

void Manager::release(Slot slot) {
  truncate(slot, 0);
  at(slot).open = false;
}

bool Manager::reserve(Slot slot, int tokens, std::vector<PageCopy>& copies) {
  Sequence& sequence = at(slot);
  assert(sequence.open && tokens > 0);
  const int held = static_cast<int>(sequence.pages.size());
  const int missing = std::max(ceil_div(sequence.length + tokens, kPageTokens) - held, 0);
  const int first = sequence.length / kPageTokens;
  const bool shared = first < held && users_[sequence.pages[first]] > 1;
  if (missing + shared > free_pages()) return false;

  if (shared) {
    copies.push_back({.from = sequence.pages[first], .to = take_page()});
    drop_page(copies.back().from);
    sequence.pages[first] = copies.back().to;
  }
  for (int i = 0; i < missing; ++i) sequence.pages.push_back(take_page());
  return true;
}

void Manager::commit(Slot slot, int tokens) {
  at(slot).length += tokens;
  assert(length(slot) <= pages(slot).size() * kPageTokens);
}

void Manager::truncate(Slot slot, int length) {
  Sequence& sequence = at(slot);
  sequence.length = std::min(sequence.length, length);
  while (sequence.pages.size() > ceil_div(sequence.length, kPageTokens)) {
    drop_page(sequence.pages.back());
    sequence.pages.pop_back();
  }
}

int32_t Manager::take_page() {
  const int32_t page = free_.top();
  free_.pop();
  users_[page] = 1;
  return page;
}

void Manager::drop_page(int32_t page) {
  if (--users_[page] == 0) free_.push(page);
}

}  // namespace quern::state
