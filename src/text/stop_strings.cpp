#include "text/stop_strings.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/report.h"
#include "text/utf8.h"

namespace quern::text {

size_t StopStrings::Search::advance(size_t from, char byte) const {
  while (from > 0 && stop[from] != byte) from = border[from];
  return stop[from] == byte ? from + 1 : 0;
}

StopStrings::StopStrings(std::span<const std::string> stops) {
  constexpr size_t kMostStops = 256;
  constexpr size_t kLongestStop = 4096;
  require(stops.size() <= kMostStops, "there are {} stop strings; the limit is {}", stops.size(),
          kMostStops);
  for (const std::string& stop : stops) {
    require(!stop.empty(), "a stop string is empty");
    require(stop.size() <= kLongestStop, "a stop string has {} bytes; the limit is {}", stop.size(),
            kLongestStop);
    require(to_valid_utf8(stop) == stop, "the stop string {} is not UTF-8", quote(stop));
    Search search = {stop, {0, 0}};
    for (const char byte : stop.substr(1)) {
      search.border.push_back(search.advance(search.border.back(), byte));
    }
    searches_.push_back(std::move(search));
  }
  std::ranges::sort(searches_, std::greater(), [](const Search& s) { return s.stop.size(); });
}

std::string StopStrings::push(std::string_view text) {
  if (met_) return {};
  for (const char byte : text) {
    held_ += byte;
    for (Search& search : searches_) {
      search.matched = search.advance(search.matched, byte);
      if (search.matched < search.stop.size()) continue;
      met_ = search.stop;
      held_.resize(held_.size() - search.matched);
      return finish();
    }
  }
  size_t doubtful = 0;
  for (const Search& search : searches_) doubtful = std::max(doubtful, search.matched);
  std::string clear = held_.substr(0, held_.size() - doubtful);
  held_.erase(0, clear.size());
  return clear;
}

bool StopStrings::contains(std::string_view stop) const {
  return std::ranges::count(searches_, stop, &Search::stop) != 0;
}

std::string StopStrings::finish() {
  for (Search& search : searches_) search.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace quern::text
