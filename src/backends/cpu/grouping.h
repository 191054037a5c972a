#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/rows.h"

namespace quern::cpu {

/// The most rows that share one pass over a strip: their results stay in the nearer caches.
constexpr int kBatchRows = 132;

/// Consecutive places that use the same group of a matrix.
struct Batch {
  int group;
  int first;
  int count;
};

/// Sorts a step's work by the weights that it needs, so that each group is read once. Each slot of
/// each token gets a place; a dense layer has one slot and one group.
class Grouping {
 public:
  static constexpr int kNoPlace = -1;

  /// Makes room, so that grouping allocates nothing.
  void reserve(int64_t slots, int64_t groups);

  void dense(int tokens);
  /// The input has a row for each head of each token, and those rows count as its tokens.
  void by_head(int tokens, int heads);
  /// Keeps the order of the tokens within an expert. Ids outside the experts get no place.
  void by_expert(Rows<const int32_t> ids, int experts);

  std::span<const Batch> batches() const { return batches_; }
  int places() const { return static_cast<int>(tokens_.size()); }
  /// The token at each place.
  std::span<const int> tokens() const { return tokens_; }
  /// The place of each slot, after `by_expert`.
  std::span<const int> places_of_slots() const { return places_; }
  /// The reverse.
  std::span<const int> slots_of_places() const { return slots_; }

 private:
  void add_batches(int group, int first, int count);

  std::vector<Batch> batches_;
  std::vector<int> tokens_;
  std::vector<int> places_;
  std::vector<int> slots_;
  std::vector<int> next_;  ///< by expert
};

}  // namespace quern::cpu
