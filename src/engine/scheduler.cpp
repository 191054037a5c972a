#include "engine/scheduler.h"

#include <algorithm>
#include <cassert>
#include <set>
#include <tuple>
#include <utility>

namespace quern {

// A token on the device can be named only by the very next step.
static_assert(kStepsInFlight == 2);

void Scheduler::close(SequenceId id) {
  drop_rows(id);
  roster_.close(id);
}

int Scheduler::start(SequenceId id, Request request) {
  suppress(request, limits_.suppressed);
  roster_.start(id, Transcript(std::move(request), limits_.vocabulary, limits_.context));
  drop_rows(id);
  return cached(id);
}

void Scheduler::stop(SequenceId id, int keep) {
  drop_rows(id);
  roster_.stop(id, keep);
}

void Scheduler::drop_rows(SequenceId id) {
  for (Flight& flight : flights_) {
    for (std::vector<Row>* rows : {&flight.rows, &flight.spans}) {
      for (Row& row : *rows) {
        if (row.id == id) row.id.reset();
      }
    }
  }
}

std::optional<Scheduler::Batch> Scheduler::next() {
  if (must_wait()) return {};
  if (in_flight_ == 0) oldest_ = 0;
  Flight& flight = flights_[(oldest_ + in_flight_) % flights_.size()];
  flight.rows.clear();
  flight.spans.clear();
  flight.reads = false;
  // Copies stay until a step has taken them.
  if (!spans_.empty()) copies_.clear();
  tokens_.clear();
  spans_.clear();
  output_rows_.clear();
  sampling_.clear();

  roster_.admit(copies_);
  const std::vector<Roster::Share> shares = share_out();
  roster_.make_room(shares, copies_);
  for (const Roster::Share& share : shares) {
    if (roster_.admitted(share.id)) add_span(share, flight);
  }
  if (spans_.empty()) return {};
  ++in_flight_;
  return Batch{copies_, make_step(flight)};
}

bool Scheduler::must_wait() const {
  if (limits_.micro_batches > 0) return in_flight_ == limits_.micro_batches;
  if (in_flight_ != 1) return in_flight_ > 0;
  // A prompt's step is long. Queueing behind it would gain nothing, and would delay both the first
  // token and a cancellation. And to leave a sequence out until its mask is known would split the
  // batch in two, each reading all the weights.
  return flights_[oldest_].reads || std::ranges::any_of(roster_.running(), [&](SequenceId id) {
           return transcript(id).awaits_token();
         });
}

std::pair<std::vector<SequenceId>, int> Scheduler::candidates() const {
  const std::span<const SequenceId> running = roster_.running();
  const int most = limits_.cache.capacity.tokens;
  const int batches = limits_.micro_batches;
  if (batches == 0) return {{running.begin(), running.end()}, most};

  std::set<SequenceId> awaited;
  for (int age = 0; age < in_flight_; ++age) {
    for (const auto& [id, position] : flights_[(oldest_ + age) % batches].rows) {
      if (id && transcript(*id).samples_at(position)) awaited.insert(*id);
    }
  }
  const auto answering = [&](SequenceId id) { return roster_.answering(id); };
  const int answers = ceil_div<int>(std::ranges::count_if(running, answering), batches);
  std::vector<SequenceId> chosen;
  int taken = 0;
  int64_t unread = 0;
  for (const SequenceId id : running) {
    if (awaited.contains(id) || (answering(id) && ++taken > answers)) continue;
    chosen.push_back(id);
    if (roster_.admitted(id) && !answering(id)) unread += roster_.unread(id);
  }
  // A short prompt is cut too, so that the next rank starts on it soon.
  const int64_t reading = std::max<int64_t>(ceil_div(unread, 2 * batches), ceil_div(most, 4));
  return {chosen, std::min<int64_t>(answers + reading, most)};
}

std::vector<Roster::Share> Scheduler::share_out() const {
  std::vector<Roster::Share> shares;
  std::vector<SequenceId> ready;
  int tokens = 0;
  std::tie(ready, tokens) = candidates();
  int outputs = limits_.cache.capacity.outputs;
  const auto give = [&](SequenceId id) {
    const int silent = transcript(id).next_output - cached(id);
    const int count = std::min({roster_.readable(id), tokens, silent + outputs});
    if (count <= 0) return;
    shares.push_back({id, count});
    tokens -= count;
    outputs -= std::max(count - silent, 0);
  };

  // Answers go first, so that a long prompt never stalls them.
  for (const SequenceId id : ready) {
    if (roster_.answering(id)) give(id);
  }
  // Up to half of the rest goes to prompts that it can finish, so that they need not wait either.
  int budget = tokens / 2;
  std::vector<SequenceId> long_ones;
  for (const SequenceId id : ready) {
    if (!roster_.admitted(id) || roster_.answering(id)) continue;
    if (roster_.unread(id) > budget) {
      long_ones.push_back(id);
    } else {
      budget -= roster_.unread(id);
      give(id);
    }
  }
  for (const SequenceId id : long_ones) give(id);
  return shares;
}

void Scheduler::add_span(const Roster::Share& share, Flight& flight) {
  Transcript& text = roster_.text(share.id);
  flight.reads |= !roster_.answering(share.id);
  const int first = spans_.emplace_back(roster_.commit(share)).first_position;
  flight.spans.push_back({share.id, first});
  for (int position = first; position < first + share.tokens; ++position) {
    tokens_.push_back(text.tokens[position]);
    if (position < text.next_output) continue;
    sampling_.push_back(text.hand_out(static_cast<int>(output_rows_.size())));
    output_rows_.push_back(static_cast<int>(tokens_.size()) - 1);
    flight.rows.push_back({share.id, position});
  }
}

Step Scheduler::make_step(Flight& flight) {
  flight.failures.assign(spans_.size(), {});
  Step step = {
      .tokens = tokens_, .spans = spans_, .output_rows = output_rows_, .failures = flight.failures};
  bool wants_logits = false;
  for (const Row& row : flight.rows) {
    const Transcript& text = transcript(*row.id);
    wants_logits |= row.position >= text.request.logits_from;
    if (text.samples_at(row.position)) step.sampling = sampling_;
  }
  if (wants_logits) {
    flight.logits.resize(flight.rows.size() * limits_.vocabulary);
    output_ = {limits_.logits, std::as_writable_bytes(std::span(flight.logits))};
    step.outputs = {&output_, 1};
  }
  return step;
}

std::span<const Event> Scheduler::complete(std::span<const Token> sampled) {
  assert(in_flight_ > 0);
  events_.clear();
  if (fail_spans(flights_[oldest_])) start_over();
  settle(flights_[oldest_], sampled);
  oldest_ = (oldest_ + 1) % flights_.size();
  --in_flight_;
  return events_;
}

void Scheduler::settle(const Flight& flight, std::span<const Token> sampled) {
  for (size_t row = 0; row < flight.rows.size(); ++row) {
    const auto [id, position] = flight.rows[row];
    if (!id) continue;
    Transcript& text = roster_.text(*id);
    Event& event = events_.emplace_back(Event{.sequence = *id, .position = position});
    if (position >= text.request.logits_from) {
      event.logits = std::span(flight.logits).subspan(row * limits_.vocabulary, limits_.vocabulary);
    }
    text.settle(event, row < sampled.size() ? sampled[row] : kNoToken);
    if (event.finish) stop(*id);
  }
}

// Returns whether any span has failed, even one whose request has ended.
bool Scheduler::fail_spans(const Flight& flight) {
  bool any = false;
  for (size_t span = 0; span < flight.spans.size(); ++span) {
    if (flight.failures[span].empty()) continue;
    any = true;
    const auto [id, position] = flight.spans[span];
    if (!id) continue;
    events_.push_back({*id, position, kNoToken, {}, Finish::Failed, flight.failures[span]});
    stop(*id);
  }
  return any;
}

// A span's pages are shared as soon as its step is handed out, so a wrong one may have spread to
// any sequence. The steps in flight are void, and nothing in the cache is trusted.
void Scheduler::start_over() {
  for (int age = 0; age < in_flight_; ++age) {
    Flight& flight = flights_[(oldest_ + age) % flights_.size()];
    for (const auto& [id, position] : std::exchange(flight.rows, {})) {
      if (id) roster_.text(*id).take_back(position);
    }
    flight.spans.clear();
  }
  roster_.forget();
}

}  // namespace quern
