#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "engine/service.h"

namespace quern {

/// All the news of a job, to its end.
inline News outcome(Ticket ticket) {
  std::vector<Prediction> all;
  for (;;) {
    News news = ticket.take(std::chrono::seconds(1));
    all.insert(all.end(), news.predictions.begin(), news.predictions.end());
    news.predictions = all;
    if (news.finish) return news;
  }
}

inline std::vector<Token> tokens_of(const News& news) {
  std::vector<Token> tokens(news.predictions.size());
  std::ranges::transform(news.predictions, tokens.begin(), &Prediction::token);
  return tokens;
}

}  // namespace quern
