#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer/token_table.h"

namespace quern::text {

constexpr size_t kMaxMerges = 1 << 22;

/// What two neighbours become. Lower ranks merge first.
struct Merge {
  uint32_t rank = 0;
  Token token = kNoToken;
};

/// A tokenizer's merges, by the pair of tokens that each joins.
class MergeTable {
 public:
  /// Each of `merges` is two spellings with a space between them.
  MergeTable(std::span<const std::string> merges, const TokenTable& tokens);

  Merge find(Token left, Token right) const { return slots_[slot_of(left, right)].merge; }

 private:
  struct Slot {
    Token left = kNoToken;
    Token right = kNoToken;
    Merge merge;
  };
  size_t slot_of(Token left, Token right) const;

  std::vector<Slot> slots_;
};

/// A token, and the bytes of a word that it covers.
struct Symbol {
  Token token;
  uint32_t begin;
  uint32_t end;
};

/// Byte-pair encoding of one word after another, in n log n time.
class Merger {
 public:
  /// Merges neighbours, the lowest rank first and of those the leftmost, until `find(left, right)`
  /// has no token for any pair.
  template <typename Find>
  void merge(std::vector<Symbol>& symbols, const Find& find) {
    const int count = static_cast<int>(symbols.size());
    if (count < 2) return;
    links_.resize(count);
    for (int index = 0; index < count; ++index) links_[index] = {index - 1, index + 1};

    const auto consider = [&](int left) {
      if (left < 0 || links_[left].next == count) return;
      const Symbol& right = symbols[links_[left].next];
      const Merge found = find(symbols[left], right);
      if (found.token == kNoToken) return;
      heap_.push_back({uint64_t{found.rank} << 32 | left, found.token, right.end});
      std::ranges::push_heap(heap_, std::greater(), &Candidate::order);
    };
    for (int left = 0; left < count; ++left) consider(left);

    while (!heap_.empty()) {
      std::ranges::pop_heap(heap_, std::greater(), &Candidate::order);
      const Candidate best = heap_.back();
      heap_.pop_back();
      const auto left = static_cast<int>(best.order & UINT32_MAX);
      const int right = links_[left].next;
      if (right == count || symbols[right].end != best.end) continue;  // One has merged since.
      symbols[left] = {best.token, symbols[left].begin, best.end};
      const int after = links_[right].next;
      links_[left].next = after;
      if (after != count) links_[after].previous = left;
      links_[right].next = count;
      consider(links_[left].previous);
      consider(left);
    }

    size_t kept = 0;
    for (int index = 0; index != count; index = links_[index].next)
      symbols[kept++] = symbols[index];
    symbols.resize(kept);
  }

 private:
  struct Link {
    int previous;
    int next;
  };
  struct Candidate {
    uint64_t order;  // The rank, then the left symbol's index.
    Token token;
    uint32_t end;
  };
  std::vector<Link> links_;
  std::vector<Candidate> heap_;
};

}  // namespace quern::text
