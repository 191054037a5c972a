#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/roster.h"

namespace quern {

/// Turns the requests of many sequences into steps, and the steps' results into events. It knows no
/// device: its caller runs each batch, in order, and hands back what was sampled.
class Scheduler {
 public:
  struct Limits {
    Roster::Limits cache;
    int context = 0;
    int vocabulary = 0;
    ValueId logits{};
    std::vector<Token> suppressed;  ///< in every request
    /// For a model in several parts: the steps in flight, over which the work is spread. None of
    /// them has a sequence whose last token is still on its way. With 0, a step is queued behind
    /// the one that samples its tokens.
    int micro_batches = 0;
  };

  /// Borrowed from the scheduler until its next call.
  struct Batch {
    std::span<const state::Copy> copies;  ///< to be made before the step, in this order
    Step step;
  };

  explicit Scheduler(const Limits& limits)
      : limits_(limits),
        roster_(limits.cache),
        flights_(limits.micro_batches > 0 ? limits.micro_batches : kStepsInFlight) {}

  /// A new, empty sequence. Throws if there is no room for another.
  SequenceId open() { return roster_.open(); }
  /// A new sequence that starts with the cache of `parent`, which must be idle.
  SequenceId fork(SequenceId parent) { return roster_.fork(parent); }
  void close(SequenceId id);

  /// Starts a request, in place of any that the sequence is running. Returns how many of the
  /// prompt's tokens are already in the sequence's cache and will not be read again.
  int start(SequenceId id, Request request);
  /// Ends the sequence's request, if any, with no further event. Its cache keeps what was read, up
  /// to `keep` tokens, or nothing if its state cannot go back that far.
  void stop(SequenceId id, int keep = kNoLimit);
  /// The tokens that are in the sequence's cache, or on their way.
  int cached(SequenceId id) const { return roster_.cached(id); }
  const Transcript& transcript(SequenceId id) const { return roster_.text(id); }
  Roster::Load load() const { return roster_.load(); }

  /// The next step, unless there is no work, or an earlier step must be completed first.
  std::optional<Batch> next();
  /// Takes the result of the oldest step. The events stay valid until `next` or `complete`.
  /// Requests that the step has failures for end with them, and all others read their texts again.
  std::span<const Event> complete(std::span<const Token> sampled);
  int in_flight() const { return in_flight_; }

 private:
  struct Row {
    std::optional<SequenceId> id;  ///< none once its request has ended
    int position;
  };
  /// A step that has been handed out and not completed.
  struct Flight {
    std::vector<Row> rows;
    std::vector<Row> spans;  ///< the first row of each; none if the step is void
    std::vector<std::string> failures;
    std::vector<float> logits;
    bool reads = false;  ///< a prompt, or an answer for the second time
  };

  void drop_rows(SequenceId id);
  bool must_wait() const;
  /// The running sequences that may be in the next step, and the most tokens that it should have.
  std::pair<std::vector<SequenceId>, int> candidates() const;
  std::vector<Roster::Share> share_out() const;
  void add_span(const Roster::Share& share, Flight& flight);
  Step make_step(Flight& flight);
  void settle(const Flight& flight, std::span<const Token> sampled);
  bool fail_spans(const Flight& flight);
  void start_over();

  Limits limits_;
  Roster roster_;
  std::vector<Flight> flights_;
  int oldest_ = 0;
  int in_flight_ = 0;

  // What batches and events borrow.
  std::vector<state::Copy> copies_;
  std::vector<Token> tokens_;
  std::vector<Span> spans_;
  std::vector<int> output_rows_;
  std::vector<Sampling> sampling_;
  Step::Output output_;
  std::vector<Event> events_;
};

}  // namespace quern
