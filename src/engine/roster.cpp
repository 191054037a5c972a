#include "engine/roster.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"

namespace quern {

Roster::Roster(const Limits& limits)
    : limits_(limits),
      state_(limits.capacity, limits.retention, limits.sequences()),
      sequences_(limits.sequences()) {}

SequenceId Roster::open() { return opened(state_.open()); }

SequenceId Roster::fork(SequenceId parent) {
  require(std::ranges::count(running_, parent) == 0, "cannot fork a sequence while it runs");
  const SequenceId child = opened(state_.fork(parent));
  text(child).tokens = text(parent).tokens;
  text(child).read = text(parent).read;
  return child;
}

SequenceId Roster::opened(std::optional<SequenceId> id) const {
  require(id.has_value(), "all {} of the engine's sequences are in use", limits_.sequences());
  return *id;
}

void Roster::close(SequenceId id) {
  stop(id, 0);
  state_.release(id);
  at(id) = {};
}

void Roster::start(SequenceId id, Transcript text) {
  // The cache holds no logits, so the positions that must give some are read again.
  stop(id, state::common_length(text.tokens, reusable(id, text.next_output)));
  Sequence& sequence = at(id) = {std::move(text), started_++};
  running_.push_back(id);

  Request& request = sequence.text.request;
  if (!limits_.retention.needs_snapshots()) return;
  if (limits_.snapshots == 0) request.cache_scope.reset();
  if (!request.cache_scope) return;
  sequence.boundaries = {request.boundaries.begin(), request.boundaries.end()};
  sequence.add_boundary(sequence.text.prompt() - 1);  // for the same prompt again
}

void Roster::stop(SequenceId id, int keep) {
  if (std::erase(running_, id) > 0) snapshot(id, cached(id));
  // Steps in flight still write these entries, but before any later step or copy can use them.
  state_.truncate(id, static_cast<int>(text(id).seen(keep).size()));
  text(id).tokens.resize(cached(id));
  at(id).admitted = false;
}

Roster::Load Roster::load() const {
  const int busy = std::ranges::count_if(running_, [&](SequenceId id) { return admitted(id); });
  return {busy, static_cast<int>(running_.size()) - busy,
          limits_.capacity.pages - state_.unused(Pool::Full), state_.snapshots(), preemptions_};
}

void Roster::forget() {
  for (size_t index = 0; index < sequences_.size(); ++index) {
    const auto id = static_cast<SequenceId>(index);
    state_.truncate(id, 0);
    at(id).admitted = false;
    if (std::ranges::count(running_, id) == 0) text(id).tokens.clear();
  }
  state_.forget();
}

bool Roster::answering(SequenceId id) const {
  return admitted(id) && cached(id) >= text(id).prompt() && unread(id) <= 1;
}

int Roster::readable(SequenceId id) const {
  const int first = cached(id);
  // An answer that is read again must leave the bits that it left when it was generated.
  const int last = first < text(id).prompt() ? text(id).prompt() : text(id).known();
  // A slot has only the state at the end of a span, where a window has all of the span's.
  return std::min(last, limits_.retention.recurrent ? at(id).boundary_after(first) : last) - first;
}

void Roster::admit(std::vector<state::Copy>& copies) {
  const Load before = load();
  if (before.waiting == 0) return;
  // Whoever will outgrow its pages is left one more, or a newcomer would be preempted at once.
  const auto grows = [&](SequenceId id) {
    return admitted(id) && text(id).end > state_.held(id, Pool::Full).size() * kPageTokens;
  };
  int spare = static_cast<int>(std::ranges::count_if(running_, grows));
  int busy = before.admitted;
  for (const SequenceId id : running_) {
    if (busy == limits_.capacity.spans) return;
    const auto is_ahead = [&](SequenceId reader) { return waits_for(id, reader); };
    if (admitted(id) || std::ranges::any_of(running_, is_ahead)) continue;
    if (!try_to_admit(id, spare, copies)) return require(busy > 0, "the cache is full");
    spare += grows(id);
    ++busy;
  }
}

// Whether `reader` has yet to read text that both start with, and will leave it in the cache.
bool Roster::waits_for(SequenceId id, SequenceId reader) {
  const std::optional<std::string>& scope = text(id).request.cache_scope;
  if (!admitted(reader) || cached(reader) >= text(reader).prompt()) return false;
  if (!scope || scope != text(reader).request.cache_scope) return false;
  const int shared =
      state::common_length(text(reader).request.prompt, reusable(id, text(id).next_output));
  if (shared >= cached(reader) + kPageTokens) at(reader).add_boundary(shared);
  return at(reader).boundary_after(cached(reader)) <= shared;
}

bool Roster::try_to_admit(SequenceId id, int spare, std::vector<state::Copy>& copies) {
  Sequence& sequence = at(id);
  const int own = cached(id);
  int known = 0;
  if (const auto& scope = sequence.text.request.cache_scope; scope && own == 0) {
    const int limit = std::min(sequence.text.next_output, sequence.text.known() - 1);
    known = state_.restore(id, *scope, reusable(id, limit));
  }
  if (!state_.reserve(id, {.tokens = 1, .ahead = unread(id), .spare = spare}, copies)) {
    state_.truncate(id, own);
    return false;
  }
  sequence.admitted = true;
  if (!sequence.text.reused) sequence.text.reused = cached(id);
  // Where two texts have parted, a third is likely to.
  if (known >= cached(id) + kPageTokens) sequence.add_boundary(known);
  snapshot_boundaries(id, 0);  // so that a system prompt's snapshot does not age while it is in use
  return true;
}

// Oldest first, so that nobody is preempted who has just been given room.
void Roster::make_room(std::vector<Share> shares, std::vector<state::Copy>& copies) {
  std::ranges::sort(shares, {}, [&](const Share& share) { return at(share.id).number; });
  for (const auto [id, tokens] : shares) {
    while (admitted(id) && !state_.reserve(id, {.tokens = tokens}, copies)) preempt_youngest();
  }
}

void Roster::preempt_youngest() {
  const SequenceId victim = *std::find_if(running_.rbegin(), running_.rend(),
                                          [&](SequenceId id) { return admitted(id); });
  snapshot(victim, cached(victim));
  state_.truncate(victim, 0);
  at(victim).admitted = false;
  ++preemptions_;
}

Span Roster::commit(const Share& share) {
  const SequenceId id = share.id;
  const bool reads = !answering(id);
  Span span = state_.commit(id, share.tokens);
  span.generated = span.first_position >= text(id).prompt();
  if (const auto& scope = text(id).request.cache_scope; scope && reads) {
    state_.remember(id, *scope, reusable(id, cached(id)));
    snapshot_boundaries(id, span.first_position);
  }
  state_.slide(id);
  return span;
}

// Those of its first `length` tokens whose cache a prompt may take over.
std::span<const Token> Roster::reusable(SequenceId id, int length) const {
  return text(id).seen(limits_.reuses_answers ? length : std::min(length, text(id).read));
}

void Roster::snapshot(SequenceId id, int length) {
  const std::optional<std::string>& scope = text(id).request.cache_scope;
  if (scope) state_.snapshot(id, *scope, reusable(id, length));
}

void Roster::snapshot_boundaries(SequenceId id, int after) {
  for (const int position : at(id).boundaries) {
    if (position > after && position <= cached(id)) snapshot(id, position);
  }
}

// A snapshot may cost a step, which is more than to read a few tokens again.
void Roster::Sequence::add_boundary(int position) {
  const auto next = boundaries.upper_bound(position);
  const int last = next == boundaries.begin() ? 0 : *std::prev(next);
  if (position - last >= kPageTokens) boundaries.insert(position);
}

int Roster::Sequence::boundary_after(int position) const {
  const auto next = boundaries.upper_bound(position);
  return next == boundaries.end() ? kNoLimit : *next;
}

}  // namespace quern
