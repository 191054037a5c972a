#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"
#include "plan/backend.h"
#include "state/manager.h"

namespace quern {

/// Turns the requests of many sequences into steps, and the steps' results into events. It knows no
/// device: its caller runs each batch, in order, and hands back what was sampled.
class Scheduler {
 public:
  struct Limits {
    Capacity capacity;  ///< with pages for every sequence to fill its context
    int context = 0;
    int vocabulary = 0;
    ValueId logits{};
    /// Whether a prompt may take over the cache of an earlier answer, or must read that text again.
    bool reuses_answers = true;
  };

  /// Borrowed from the scheduler until its next call.
  struct Batch {
    std::span<const state::PageCopy> copies;  ///< to be made before the step
    Step step;
  };

  explicit Scheduler(const Limits& limits);

  /// A new, empty sequence. Throws if there is no room for another.
  Slot open();
  /// A new sequence that starts with the cache of `parent`, which must be idle.
  Slot fork(Slot parent);
  void close(Slot slot);

  /// Starts a request, in place of any that the sequence is running. Returns how many of the
  /// prompt's tokens are already in the sequence's cache and will not be read again.
  int start(Slot slot, Request request);
  /// Ends the sequence's request, if any, with no further event. Its cache keeps what was read, up
  /// to `keep` tokens.
  void stop(Slot slot, int keep = kNoLimit);
  /// The tokens that are in the sequence's cache, or on their way.
  int cached(Slot slot) const { return state_.length(slot); }

  /// The next step, unless there is no work, or an earlier step must be completed first.
  std::optional<Batch> next();
  /// Takes the result of the oldest step. The events stay valid until `next` or `complete`.
  std::span<const Event> complete(std::span<const Token> sampled);
  int in_flight() const { return in_flight_; }

 private:
  struct Sequence {
    Request request;
    /// The prompt and the answer so far. A token still on the device is a `sampled_token`.
    std::vector<Token> tokens;
    int read = 0;  ///< the first tokens, which came in prompts
    int end = 0;   ///< the length at which the answer ends

    /// Which token of the answer is sampled at `position`, if any is.
    std::optional<int> answer_index(int position) const;
    std::optional<Finish> finish_at(const Event& event) const;
  };
  struct Row {
    std::optional<Slot> slot;  ///< none once its request has ended
    int position;
  };
  /// A step that has been handed out and not completed.
  struct Flight {
    std::vector<Row> rows;
    std::vector<float> logits;
    bool reads_prompt = false;
  };

  Sequence& at(Slot slot) { return sequences_[static_cast<size_t>(slot)]; }
  void add_span(Slot slot, Flight& flight);
  void add_row(Slot slot, int position, Flight& flight);
  Step make_step(Flight& flight);

  Limits limits_;
  state::Manager state_;
  std::vector<Sequence> sequences_;  ///< by slot
  std::vector<Slot> running_;        ///< oldest request first
  std::array<Flight, kStepsInFlight> flights_;
  int oldest_ = 0;
  int in_flight_ = 0;

  // What batches and events borrow.
  std::vector<state::PageCopy> copies_;
  std::vector<Token> tokens_;
  std::vector<Span> spans_;
  std::vector<int> output_rows_;
  std::vector<Sampling> sampling_;
  Step::Output output_;
  std::vector<Event> events_;
};

}  // namespace quern
