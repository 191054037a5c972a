#include "state/manager.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace quern::state {
namespace {

/// Snapshots of windows may share all their pages, so no pool limits their number.
constexpr int kMostSnapshots = 256;

}  // namespace

Manager::Manager(const Capacity& capacity, Retention retention, int sequences)
    : retention_(retention),
      sequences_(sequences),
      pools_{{Entries(capacity.pages), Entries(capacity.window_pages), Entries(capacity.slots)}},
      prefixes_(capacity.pages),
      snapshots_(retention, std::max(kMostSnapshots, sequences)) {}

std::optional<SequenceId> Manager::open() {
  const auto closed = std::ranges::find(sequences_, false, &Sequence::open);
  if (closed == sequences_.end()) return std::nullopt;
  closed->open = true;
  return static_cast<SequenceId>(closed - sequences_.begin());
}

std::optional<SequenceId> Manager::fork(SequenceId parent) {
  const std::optional<SequenceId> child = open();
  if (child) adopt(*child, static_cast<const Holding&>(at(parent)));
  return child;
}

void Manager::release(SequenceId id) {
  truncate(id, 0);
  at(id).open = false;
}

bool Manager::reserve(SequenceId id, const Demand& demand, std::vector<Copy>& copies) {
  Sequence& sequence = at(id);
  assert(sequence.open && demand.tokens > 0);
  for (const Pool pool : kPools) {
    const std::optional<int> index = overwritten(sequence, pool);
    const bool contested = index && pools_[pool].users(sequence.tables[pool].entries[*index]) > 1;
    const int needed = missing(sequence, pool, demand) + contested;
    if (needed > 0 && needed + (pool == Pool::Full ? demand.spare : 0) > unused(pool)) return false;
  }
  for (const Pool pool : kPools) {
    std::vector<int32_t>& entries = sequence.tables[pool].entries;
    if (const auto index = overwritten(sequence, pool)) make_own(pool, entries[*index], copies);
    for (int i = missing(sequence, pool, demand); i > 0; --i) entries.push_back(take(pool));
  }
  sequence.appends = true;
  return true;
}

Span Manager::commit(SequenceId id, int tokens) {
  Sequence& sequence = at(id);
  for ([[maybe_unused]] const Pool pool : kPools) assert(missing(sequence, pool, {tokens}) == 0);
  sequence.length += tokens;
  return {.tokens = tokens,
          .first_position = sequence.length - tokens,
          .pages = sequence.tables[Pool::Full].entries,
          .slot = retention_.recurrent ? held(id, Pool::Slots).front() : 0,
          .window_pages = sequence.tables[Pool::Window].entries};
}

void Manager::slide(SequenceId id) {
  Table& table = at(id).tables[Pool::Window];
  for (; table.first < retention_.first(Pool::Window, length(id)); ++table.first) {
    pools_[Pool::Window].drop(table.entries[table.first]);
  }
}

void Manager::truncate(SequenceId id, int length) {
  Sequence& sequence = at(id);
  if (length < sequence.length) {
    sequence.length = retention_.can_restore(sequence, length) ? length : 0;
    sequence.appends = false;
  }
  for (const Pool pool : kPools) {
    Table& table = sequence.tables[pool];
    for (; table.end() > retention_.end(pool, sequence.length); table.entries.pop_back()) {
      if (table.end() > table.first) pools_[pool].drop(table.entries.back());
    }
    table.first = std::min(table.first, table.end());
  }
}

void Manager::remember(SequenceId id, std::string_view scope, std::span<const Token> tokens) {
  assert(tokens.size() <= length(id));
  prefixes_.insert(scope, tokens, held(id, Pool::Full), pools_[Pool::Full]);
}

void Manager::snapshot(SequenceId id, std::string_view scope, std::span<const Token> tokens) {
  remember(id, scope, tokens);
  if (retention_.needs_snapshots()) snapshots_.insert(scope, tokens, at(id), pools_);
}

int Manager::restore(SequenceId id, std::string_view scope, std::span<const Token> tokens) {
  assert(held(id, Pool::Full).empty());
  std::vector<int32_t> pages;
  const int known = prefixes_.find(scope, tokens, pages);
  Holding found = {.length = known};
  if (retention_.needs_snapshots()) found = snapshots_.find(scope, tokens.first(known));
  found.tables[Pool::Full].entries = std::move(pages);
  adopt(id, std::move(found));
  return known;
}

void Manager::forget() {
  while (!prefixes_.empty()) evict(Pool::Full);
  while (snapshots() > 0) evict(Pool::Slots);
}

void Manager::adopt(SequenceId id, Holding holding) {
  for (const Pool pool : kPools) {
    for (const int32_t entry : holding.tables[pool].held()) pools_[pool].use(entry);
  }
  at(id) = {std::move(holding), true};
  truncate(id, length(id));  // pages beyond its length stay their owner's
}

// The place in its table of the entry that the next token may spoil for others.
std::optional<int> Manager::overwritten(const Sequence& sequence, Pool pool) {
  const int index = pool == Pool::Slots ? 0 : sequence.length / kPageTokens;
  const bool harmless = sequence.appends && pool != Pool::Slots;
  return harmless || index >= sequence.tables[pool].end() ? std::nullopt : std::optional(index);
}

int Manager::missing(const Sequence& sequence, Pool pool, const Demand& demand) const {
  const int tokens = pool == Pool::Full ? std::max(demand.tokens, demand.ahead) : demand.tokens;
  return std::max(retention_.end(pool, sequence.length + tokens) - sequence.tables[pool].end(), 0);
}

void Manager::make_own(Pool pool, int32_t& entry, std::vector<Copy>& copies) {
  Entries& entries = pools_[pool];
  // With no room for a copy, the prefix cache gives way.
  while (entries.unused() == 0 && entries.kept(entry)) evict(pool);
  if (entries.users(entry) == 1 && !entries.kept(entry)) return;
  copies.push_back({pool, entry, take(pool)});
  entries.drop(std::exchange(entry, copies.back().to));
}

int32_t Manager::take(Pool pool) {
  while (!pools_[pool].has_blank()) evict(pool);
  return pools_[pool].take();
}

void Manager::evict(Pool pool) {
  if (pool == Pool::Full) return prefixes_.evict(pools_[pool]);
  snapshots_.evict(pool, pools_);
}

}  // namespace quern::state
