#pragma once

#include <array>
#include <cstdint>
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
  /// `previous` is the token that the merge before made, and `joined` is scratch space.
  static Slot parse(std::string_view merge, uint32_t rank, const TokenTable& tokens, Token previous,
                    std::string& joined);
  size_t home_of(Token left, Token right) const;
  size_t slot_of(Token left, Token right) const;

  std::vector<Slot> slots_;
};

/// A token, and the bytes of a word that it covers.
struct Symbol {
  Token token;
  uint32_t begin;
  uint32_t end;
};

/// Possible merges, the lowest rank first and of those the leftmost. Those of one rank mostly come
/// from left to right, so they wait in sorted chains, and only each chain's head is in the heap. A
/// long run of one character then takes linear time.
class MergeQueue {
 public:
  struct Candidate {
    Merge merge;
    int left;      // The left symbol's index.
    uint32_t end;  // Where the right one ends.
  };

  bool empty() const { return heads_.empty(); }
  void reserve(size_t candidates) { nodes_.reserve(candidates); }
  void push(const Candidate& candidate);
  Candidate pop();

 private:
  static constexpr int kNone = -1;
  static constexpr int kPopped = -2;
  struct Node {
    Candidate candidate;
    int next = kNone;
  };
  struct Head {
    uint64_t order;
    int node;
  };
  uint64_t order_of(int node) const;
  void add_head(int node);

  std::vector<Node> nodes_;
  std::vector<Head> heads_;
  std::array<int, 256> tails_{};  // By rank, the node pushed last. Only a hint: it may be stale.
};

/// Byte-pair encoding of one word after another, in n log n time at worst.
class Merger {
 public:
  /// Merges neighbours, the lowest rank first and of those the leftmost, until `find(left, right)`
  /// has no token for any pair.
  template <typename Find>
  void merge(std::vector<Symbol>& symbols, const Find& find) {
    const int count = static_cast<int>(symbols.size());
    if (count < 2) return;
    queue_.reserve(size_t{3} * count);
    links_.resize(count);
    for (int index = 0; index < count; ++index) links_[index] = {index - 1, index + 1};

    const auto consider = [&](int left) {
      if (left < 0 || links_[left].next == count) return;
      const Symbol& right = symbols[links_[left].next];
      const Merge found = find(symbols[left], right);
      if (found.token != kNoToken) queue_.push({found, left, right.end});
    };
    for (int left = 0; left < count; ++left) consider(left);

    while (!queue_.empty()) {
      const auto [best, left, end] = queue_.pop();
      const int right = links_[left].next;
      if (right == count || symbols[right].end != end) continue;  // One has merged since.
      symbols[left] = {best.token, symbols[left].begin, end};
      const int after = links_[right].next;
      links_[left].next = after;
      if (after != count) links_[after].previous = left;
      links_[right].next = count;
      consider(links_[left].previous);
      consider(left);
    }

    size_t kept = 0;
    for (int at = 0; at != count; at = links_[at].next) symbols[kept++] = symbols[at];
    symbols.resize(kept);
  }

 private:
  struct Link {
    int previous;
    int next;
  };
  std::vector<Link> links_;
  MergeQueue queue_;
};

}  // namespace quern::text
