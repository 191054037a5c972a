#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "plan/backend.h"
#include "state/prefixes.h"
#include "state/snapshots.h"

namespace quern::state {

/// A sequence's name for as long as it is open.
enum class SequenceId : int32_t {};

struct Copy {
  Pool pool;
  int32_t from;
  int32_t to;
  bool operator==(const Copy&) const = default;
};

/// What a reservation asks for.
struct Demand {
  int tokens = 0;  ///< to be written next
  int ahead = 0;   ///< tokens to have full pages for, if that is more
  int spare = 0;   ///< full pages to leave to others
};

/// Says which pages and slots belong to which sequence. It knows no device and holds no state
/// itself. Sequences and the prefix cache share entries until one is to be overwritten. What is
/// only remembered counts as free, and is taken last.
class Manager {
 public:
  Manager(const Capacity& capacity, Retention retention, int sequences);

  /// A new, empty sequence, unless all are open.
  std::optional<SequenceId> open();
  /// A new sequence that shares what `parent` has committed, unless all are open.
  std::optional<SequenceId> fork(SequenceId parent);
  void release(SequenceId id);

  /// Makes room to write. The sequence gets entries of its own in place of shared ones, and the
  /// copies that must come first are added to `copies`. Without that room, changes nothing and
  /// returns false.
  [[nodiscard]] bool reserve(SequenceId id, const Demand& demand, std::vector<Copy>& copies);
  /// Counts `tokens` reserved positions as written, and says where they go. The span is valid until
  /// the sequence reserves or is cut.
  Span commit(SequenceId id, int tokens);
  /// Gives back the pages behind the window. The step that was committed still reads them, so
  /// nobody may reserve for that step any more.
  void slide(SequenceId id);
  /// Keeps at most the first `length` positions, or none if it cannot go back to that one.
  void truncate(SequenceId id, int length);

  /// Lets other sequences find the full pages of this one's first positions, which hold `tokens`,
  /// until they are needed for something else.
  void remember(SequenceId id, std::string_view scope, std::span<const Token> tokens);
  /// Also remembers what the other pools hold after `tokens`, if they still do.
  void snapshot(SequenceId id, std::string_view scope, std::span<const Token> tokens);
  /// Gives an empty sequence the longest start of `tokens` that every pool can restore in `scope`.
  /// Returns the longest that has full pages, which is where `tokens` part from all known texts.
  int restore(SequenceId id, std::string_view scope, std::span<const Token> tokens);
  /// Forgets all that was remembered. Sequences keep what they hold.
  void forget();

  int length(SequenceId id) const { return at(id).length; }
  std::span<const int32_t> held(SequenceId id, Pool pool) const {
    return at(id).tables[pool].held();
  }
  int unused(Pool pool) const { return pools_[pool].unused(); }
  int snapshots() const { return snapshots_.size(); }

 private:
  struct Sequence : Holding {
    bool open = false;
    /// Whether nobody has positions beyond this one's in its last pages. If so, it goes on in them
    /// even where they are shared.
    bool appends = false;
  };

  Sequence& at(SequenceId id) { return sequences_[static_cast<size_t>(id)]; }
  const Sequence& at(SequenceId id) const { return sequences_[static_cast<size_t>(id)]; }
  void adopt(SequenceId id, Holding holding);
  static std::optional<int> overwritten(const Sequence& sequence, Pool pool);
  int missing(const Sequence& sequence, Pool pool, const Demand& demand) const;
  void make_own(Pool pool, int32_t& entry, std::vector<Copy>& copies);
  int32_t take(Pool pool);
  void evict(Pool pool);

  Retention retention_;
  std::vector<Sequence> sequences_;
  ByPool<Entries> pools_;
  Prefixes prefixes_;
  Snapshots snapshots_;
};

}  // namespace quern::state
