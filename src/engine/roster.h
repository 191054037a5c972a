#pragma once

#include <set>
#include <span>
#include <vector>

#include "engine/transcript.h"
#include "state/manager.h"

namespace quern {

/// The open sequences, and which of their requests have room in the cache.
///
/// Requests are admitted oldest first, as the cache has room for their prompts. When one needs more
/// and there is none, the youngest gives up its own, and reads its text again later.
class Roster {
 public:
  struct Limits {
    Capacity capacity;  ///< with room for at least one sequence to fill its context
    state::Retention retention;
    int snapshots = 0;  ///< that the capacity has room for; an idle fork may stand in for each
    /// Whether a prompt may take over the cache of an earlier answer, or must read that text again.
    bool reuses_answers = true;

    int sequences() const { return capacity.spans + snapshots; }
  };

  struct Load {
    int admitted = 0;
    int waiting = 0;
    int pages_in_use = 0;
    int snapshots = 0;
    int64_t preemptions = 0;
  };

  /// A sequence's part of a step.
  struct Share {
    SequenceId id;
    int tokens;
  };

  explicit Roster(const Limits& limits);

  // As in `Scheduler`.
  SequenceId open();
  SequenceId fork(SequenceId parent);
  void close(SequenceId id);
  void start(SequenceId id, Transcript text);
  void stop(SequenceId id, int keep);
  int cached(SequenceId id) const { return state_.length(id); }
  Load load() const;
  /// Empties the whole cache. Running requests read their texts again.
  void forget();

  Transcript& text(SequenceId id) { return at(id).text; }
  const Transcript& text(SequenceId id) const { return at(id).text; }
  /// Oldest request first.
  std::span<const SequenceId> running() const { return running_; }
  bool admitted(SequenceId id) const { return at(id).admitted; }
  int unread(SequenceId id) const { return text(id).known() - cached(id); }
  /// Whether it goes on a token at a time, and reads no prompt or earlier answer.
  bool answering(SequenceId id) const;
  /// The most tokens that its next span may have.
  int readable(SequenceId id) const;

  // A step is made in this order. The copies must come before it.
  void admit(std::vector<state::Copy>& copies);
  /// Whoever is still admitted afterwards has room for its share.
  void make_room(std::vector<Share> shares, std::vector<state::Copy>& copies);
  Span commit(const Share& share);

 private:
  struct Sequence {
    Transcript text;
    int64_t number = 0;  ///< counts requests as they start
    /// Positions that other requests may go on from. Each gets a snapshot as it is passed.
    std::set<int> boundaries;
    /// Whether it has full pages for all that it has to read. If not, it waits.
    bool admitted = false;

    void add_boundary(int position);
    int boundary_after(int position) const;
  };

  Sequence& at(SequenceId id) { return sequences_[static_cast<size_t>(id)]; }
  const Sequence& at(SequenceId id) const { return sequences_[static_cast<size_t>(id)]; }
  SequenceId opened(std::optional<SequenceId> id) const;

  bool waits_for(SequenceId id, SequenceId reader);
  bool try_to_admit(SequenceId id, int spare, std::vector<state::Copy>& copies);
  void preempt_youngest();

  std::span<const Token> reusable(SequenceId id, int length) const;
  void snapshot(SequenceId id, int length);
  void snapshot_boundaries(SequenceId id, int after);

  Limits limits_;
  state::Manager state_;
  std::vector<Sequence> sequences_;  ///< by id
  std::vector<SequenceId> running_;
  int64_t started_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace quern
