#include "text/tokenizer/merges.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/report.h"

namespace quern::text {

MergeTable::MergeTable(std::span<const std::string> merges, const TokenTable& tokens) {
  require(merges.size() <= kMaxMerges, "the tokenizer has {} merges; the limit is {}",
          merges.size(), kMaxMerges);
  slots_.resize(std::bit_ceil(merges.size() * 3 / 2 + 1));
  // Merges are placed in batches, so that their slots can be fetched from memory meanwhile.
  std::vector<Slot> batch;
  Token previous = 0;
  std::string joined;
  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const Slot slot = parse(merges[rank], rank, tokens, previous, joined);
    previous = slot.merge.token;
    __builtin_prefetch(&slots_[home_of(slot.left, slot.right)]);
    if (tokens.is_text(slot.merge.token)) batch.push_back(slot);
    if (batch.size() < 32 && rank + 1 < merges.size()) continue;
    for (const Slot& ready : batch) slots_[slot_of(ready.left, ready.right)] = ready;
    batch.clear();
  }
}

MergeTable::Slot MergeTable::parse(std::string_view merge, uint32_t rank, const TokenTable& tokens,
                                   Token previous, std::string& joined) {
  const size_t space = merge.find(' ', 1);
  if (space == std::string_view::npos) {
    fail("merge {}, {}, is not two tokens with a space between them", rank, quote(merge));
  }
  const auto token_of = [&](std::string_view spelling) {
    const Token token = tokens.find(spelling);
    if (token == kNoToken) {
      fail("merge {}, {}, needs {}, which is not in the vocabulary", rank, quote(merge),
           quote(spelling));
    }
    return token;
  };
  const std::string_view left = merge.substr(0, space);
  const std::string_view right = merge.substr(space + 1);
  joined.assign(left).append(right);
  // Merges mostly make tokens in the order of their ids, which saves the slowest of the look-ups.
  Token result = std::min(previous + 1, tokens.size() - 1);
  if (tokens.spelling(result) != joined) result = token_of(joined);
  return {token_of(left), token_of(right), {rank, result}};
}

size_t MergeTable::home_of(Token left, Token right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  return ((left * kGoldenRatio + right) * kGoldenRatio >> 40) & (slots_.size() - 1);
}

size_t MergeTable::slot_of(Token left, Token right) const {
  for (size_t index = home_of(left, right);; index = (index + 1) & (slots_.size() - 1)) {
    const Slot& slot = slots_[index];
    if (slot.left == kNoToken || (slot.left == left && slot.right == right)) return index;
  }
}

uint64_t MergeQueue::order_of(int node) const {
  const Candidate& candidate = nodes_[node].candidate;
  return uint64_t{candidate.merge.rank} << 32 | candidate.left;
}

void MergeQueue::add_head(int node) {
  heads_.push_back({order_of(node), node});
  std::ranges::push_heap(heads_, std::greater(), &Head::order);
}

void MergeQueue::push(const Candidate& candidate) {
  if (empty()) nodes_.clear();
  const int node = static_cast<int>(nodes_.size());
  nodes_.push_back({candidate});
  const uint8_t hash = candidate.merge.rank * 0x9E3779B1 >> 24;
  const int tail = std::exchange(tails_[hash], node);
  if (tail < node && nodes_[tail].next == kNone && order_of(tail) <= order_of(node)) {
    nodes_[tail].next = node;
  } else {
    add_head(node);
  }
}

MergeQueue::Candidate MergeQueue::pop() {
  std::ranges::pop_heap(heads_, std::greater(), &Head::order);
  Node& node = nodes_[heads_.back().node];
  heads_.pop_back();
  if (const int next = std::exchange(node.next, kPopped); next != kNone) add_head(next);
  return node.candidate;
}

}  // namespace quern::text
