#include "backends/cpu/grouping.h"

#include <numeric>
#include <utility>

namespace quern::cpu {

void Grouping::reserve(int64_t slots, int64_t groups) {
  batches_.reserve(groups + slots / kBatchRows);
  tokens_.reserve(slots);
  places_.reserve(slots);
  slots_.reserve(slots);
  next_.reserve(groups);
}

void Grouping::dense(int tokens) {
  tokens_.resize(tokens);
  std::iota(tokens_.begin(), tokens_.end(), 0);
  batches_.clear();
  add_batches(0, 0, tokens);
}

void Grouping::by_head(int tokens, int heads) {
  tokens_.clear();
  batches_.clear();
  for (int head = 0; head < heads; ++head) {
    add_batches(head, places(), tokens);
    for (int token = 0; token < tokens; ++token) tokens_.push_back(token * heads + head);
  }
}

void Grouping::by_expert(Rows<const int32_t> ids, int experts) {
  const auto valid = [&](int32_t id) { return id >= 0 && id < experts; };
  next_.assign(experts, 0);
  for (const int32_t id : ids.all()) {
    if (valid(id)) ++next_[id];
  }
  batches_.clear();
  int places = 0;
  for (int expert = 0; expert < experts; ++expert) {
    add_batches(expert, places, next_[expert]);
    places += std::exchange(next_[expert], places);
  }
  tokens_.resize(places);
  slots_.resize(places);
  places_.clear();
  for (int token = 0; token < ids.count; ++token) {
    for (const int32_t id : ids[token]) {
      places_.push_back(valid(id) ? next_[id]++ : kNoPlace);
      if (!valid(id)) continue;
      tokens_[places_.back()] = token;
      slots_[places_.back()] = static_cast<int>(places_.size()) - 1;
    }
  }
}

void Grouping::add_batches(int group, int first, int count) {
  for (int parts = ceil_div(count, kBatchRows); parts > 0; --parts) {
    const int part = count / parts;
    batches_.push_back({group, first, part});
    first += part;
    count -= part;
  }
}

}  // namespace quern::cpu
